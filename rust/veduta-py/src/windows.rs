//! Bindings for sliding windows and their projection.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray2};
use pyo3::prelude::*;
use veduta_image::{Projection, Windows};
use veduta_kernels::require;

use crate::convert::{OrRaise, as_c_slice, as_rows, into_array, into_box_array};
use crate::pool;

/// The sliding windows of one photo.
#[pyclass(frozen, name = "Windows", module = "veduta._native")]
pub struct PyWindows(pub Windows);

/// A linear map from windows to descriptors.
#[pyclass(frozen, name = "Projection", module = "veduta._native")]
pub struct PyProjection(pub Projection);

/// Concatenates `read_row(index)` for each of `indices`, after validating them against `windows`.
pub fn gather_rows(
    windows: &Windows,
    indices: &[usize],
    read_row: impl Fn(usize) -> Vec<f32>,
) -> veduta_kernels::Result<Vec<f32>> {
    let window_count = windows.boxes().len();
    require!(
        indices.iter().all(|&index| index < window_count),
        "a window index is out of range: the photo has only {window_count} windows"
    );
    Ok(indices
        .iter()
        .map(|&index| read_row(index))
        .collect::<Vec<_>>()
        .concat())
}

#[pymethods]
impl PyWindows {
    fn __len__(&self) -> usize {
        self.0.boxes().len()
    }

    fn get_boxes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        into_box_array(py, self.0.boxes().to_vec())
    }

    fn compute_energies<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        PyArray1::from_vec(py, py.detach(|| self.0.compute_energies()))
    }

    fn dequantise_windows<'py>(
        &self,
        py: Python<'py>,
        indices: Vec<usize>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let values =
            py.detach(|| gather_rows(&self.0, &indices, |index| self.0.dequantise_window(index)));
        into_array(
            py,
            values.or_raise()?,
            [indices.len(), self.0.size_and_depth().1],
        )
    }
}

#[pymethods]
impl PyProjection {
    #[new]
    fn new(
        weights: PyReadonlyArray2<f32>,
        offsets: PyReadonlyArray2<f32>,
        size: usize,
        contrast_floor: Option<f32>,
    ) -> PyResult<Self> {
        Projection::new(
            as_rows(&weights, offsets.shape()[1])?,
            as_c_slice(&offsets)?,
            size,
            contrast_floor,
        )
        .map(Self)
        .or_raise()
    }

    fn project_windows<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Py<PyWindows>>,
    ) -> PyResult<Vec<Bound<'py, PyArray2<f32>>>> {
        let descriptor_length = self.0.descriptor_length();
        let descriptors = pool::try_map(py, &photos, |windows| {
            self.0.project_windows(&windows.get().0)
        })?;
        descriptors
            .into_iter()
            .map(|values| {
                let row_count = values.len() / descriptor_length;
                into_array(py, values, [row_count, descriptor_length])
            })
            .collect()
    }
}
