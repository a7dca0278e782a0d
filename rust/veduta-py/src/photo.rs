//! Preprocessed photos, and their feature maps.

use std::sync::Arc;

use numpy::ndarray::Dimension;
use numpy::prelude::*;
use numpy::{PyArray3, PyReadonlyArray3};
use pyo3::prelude::*;
use veduta::schema::Cells;
use veduta::{Error, FeatureMap, ImageView, Networks, Photo};
use veduta_image::{CellGrid, WindowShape};

use crate::convert::{OrRaise, as_c_slice, into_array};
use crate::image::to_image_view;
use crate::windows::PyWindows;
use crate::{document_conversion, pool};

/// One photo's pyramid, with a cache of its feature maps, and the caller's validity mask.
#[pyclass(frozen, name = "Photo", module = "veduta._native")]
pub struct PyPhoto(pub Photo, Option<Py<PyAny>>);

/// A mapping from names to objects whose `run(pixels)` gives a feature map.
pub struct PyNetworks(pub Py<PyAny>);

impl Networks for PyNetworks {
    fn run(&self, name: &str, input: ImageView) -> veduta::Result<FeatureMap> {
        let run = |py: Python<'_>| -> PyResult<_> {
            let features = self
                .0
                .bind(py)
                .get_item(name)?
                .call_method1("run", (to_pixel_array(py, input)?,))?;
            let features: PyReadonlyArray3<f32> = features.extract()?;
            Ok(FeatureMap {
                values: as_c_slice(&features)?.to_vec(),
                shape: features.dims().into_pattern().into(),
            })
        };
        Python::attach(run).map_err(|error| Error::Network(error.into()))
    }
}

pub fn to_pixel_array<'py>(
    py: Python<'py>,
    image: ImageView,
) -> PyResult<Bound<'py, PyArray3<u8>>> {
    into_array(
        py,
        image.pixels().to_vec(),
        [image.height(), image.width(), image.channels()],
    )
}

fn to_grid_arrays<'py>(
    py: Python<'py>,
    grids: &[CellGrid],
) -> PyResult<Vec<Bound<'py, PyArray3<f32>>>> {
    grids
        .iter()
        .map(|grid| into_array(py, grid.values().to_vec(), grid.shape()))
        .collect()
}

#[pymethods]
impl PyPhoto {
    #[new]
    #[pyo3(signature = (pixels, preprocessing, networks, valid_mask = None))]
    fn new(
        py: Python<'_>,
        pixels: PyReadonlyArray3<u8>,
        preprocessing: &Bound<'_, PyAny>,
        networks: Py<PyAny>,
        valid_mask: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (image, preprocessing) = (
            to_image_view(&pixels)?,
            document_conversion::parse_fields(preprocessing)?,
        );
        let photo = py.detach(|| Photo::new(image, &preprocessing)).or_raise()?;
        let photo = photo.with_networks(Arc::new(PyNetworks(networks)));
        Ok(Self(photo, valid_mask))
    }

    /// The mask that was given to the constructor. Encoders do not use it.
    #[getter]
    fn get_valid_mask(&self) -> Option<&Py<PyAny>> {
        self.1.as_ref()
    }

    fn copy_pixels<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray3<u8>>> {
        to_pixel_array(py, self.0.pixels())
    }

    fn measure_structure(&self) -> PyResult<f32> {
        self.0.measure_structure().or_raise()
    }

    fn release_grids(&self) {
        self.0.release_grids();
    }

    fn get_grids<'py>(
        &self,
        cells: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyArray3<f32>>>> {
        let (py, cells) = (cells.py(), document_conversion::parse_fields(cells)?);
        to_grid_arrays(py, &py.detach(|| self.0.get_grids(&cells)).or_raise()?)
    }

    fn get_histograms<'py>(
        &self,
        sectors: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyArray3<f32>>> {
        let (py, cells) = (
            sectors.py(),
            document_conversion::parse_fields::<Cells>(sectors)?,
        );
        Ok(to_grid_arrays(
            py,
            &py.detach(|| self.0.get_histograms(cells.as_sectors()?))
                .or_raise()?,
        )?
        .remove(0))
    }
}

#[pyfunction]
pub fn extract_windows(
    photos: Vec<Py<PyPhoto>>,
    cells: &Bound<'_, PyAny>,
    size: usize,
    stride: usize,
    bands: usize,
) -> PyResult<Vec<PyWindows>> {
    let (py, cells, shape) = (
        cells.py(),
        document_conversion::parse_fields(cells)?,
        WindowShape {
            size,
            stride,
            band_count: bands,
        },
    );
    pool::try_map(py, &photos, |photo| {
        photo.get().0.extract_windows(&cells, shape).map(PyWindows)
    })
}
