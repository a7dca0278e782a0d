//! Bindings for the features of a single image, and for evidence maps.

use numpy::prelude::*;
use numpy::{PyArray2, PyArray3, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3};
use pyo3::prelude::*;
use veduta_image::sectors::{self, HsvBins};
use veduta_image::{CellGrid, ImageView, hog};

use crate::convert::{OrRaise, as_c_slice, as_rows, into_array};
use crate::photo::to_pixel_array;

/// Borrows a C-contiguous array of shape (height, width, channels).
pub fn to_image_view<'a>(pixels: &'a PyReadonlyArray3<u8>) -> PyResult<ImageView<'a>> {
    let shape = pixels.shape();
    ImageView::new(as_c_slice(pixels)?, shape[1], shape[0], shape[2]).or_raise()
}

fn to_grid_array(py: Python<'_>, grid: CellGrid) -> PyResult<Bound<'_, PyArray3<f32>>> {
    let shape = grid.shape();
    into_array(py, grid.into_values(), shape)
}

#[pyfunction]
pub fn compute_hog<'py>(
    py: Python<'py>,
    pixels: PyReadonlyArray3<u8>,
    cell_size: usize,
) -> PyResult<Bound<'py, PyArray3<f32>>> {
    let image = to_image_view(&pixels)?;
    to_grid_array(
        py,
        py.detach(|| hog::compute_hog(image, cell_size))
            .or_raise()?,
    )
}

#[pyfunction]
pub fn resize_image<'py>(
    py: Python<'py>,
    pixels: PyReadonlyArray3<u8>,
    width: u16,
    height: u16,
) -> PyResult<Bound<'py, PyArray3<u8>>> {
    let image = to_image_view(&pixels)?;
    to_pixel_array(
        py,
        py.detach(|| image.resize(width.into(), height.into()))
            .view(),
    )
}

#[pyfunction]
pub fn compute_hsv_histograms<'py>(
    py: Python<'py>,
    pixels: PyReadonlyArray3<u8>,
    grid: [usize; 2],
    bins: [usize; 3],
    joint: bool,
) -> PyResult<Bound<'py, PyArray3<f32>>> {
    let (image, bins) = (to_image_view(&pixels)?, HsvBins::new(bins).or_raise()?);
    to_grid_array(
        py,
        py.detach(|| sectors::compute_hsv_histograms(image, grid, bins, joint))
            .or_raise()?,
    )
}

#[pyfunction]
pub fn paint_boxes<'py>(
    py: Python<'py>,
    boxes: PyReadonlyArray2<f32>,
    amounts: PyReadonlyArray1<f32>,
    width: usize,
    height: usize,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let (boxes, amounts) = (as_rows(&boxes, 4)?.as_chunks().0, as_c_slice(&amounts)?);
    let map = py.detach(|| veduta_image::paint_boxes(boxes, amounts, width, height));
    into_array(py, map.or_raise()?, [height, width])
}
