//! Bindings for detectors and non-maximum suppression.

use numpy::{Element, PyArray2, PyArray3, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use veduta_detect::{Descriptors, Detectors, JointSettings, Matches};

use crate::convert::{OrRaise, as_c_slice, as_matrix, as_rows, into_array, into_box_array};
use crate::pool;
use crate::windows::{PyProjection, PyWindows, gather_rows};

/// The quantised descriptors of one photo's windows.
#[pyclass(frozen, name = "Descriptors", module = "veduta._native")]
pub struct PyDescriptors(Descriptors);

/// A bank of linear detectors.
#[pyclass(frozen, name = "Detectors", module = "veduta._native")]
pub struct PyDetectors(Detectors);

type MatchArrays<'py> = (Bound<'py, PyArray3<f32>>, Bound<'py, PyArray3<i32>>);

#[pymethods]
impl PyDescriptors {
    fn __len__(&self) -> usize {
        self.0.windows().boxes().len()
    }

    fn get_boxes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray2<f32>>> {
        into_box_array(py, self.0.windows().boxes().to_vec())
    }

    fn dequantise_windows<'py>(
        &self,
        py: Python<'py>,
        indices: Vec<usize>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let values = py.detach(|| {
            gather_rows(self.0.windows(), &indices, |index| {
                self.0.dequantise_window(index)
            })
        });
        into_array(py, values.or_raise()?, [indices.len(), self.0.shape().1])
    }
}

impl PyDetectors {
    /// Stacks per-photo results into an array of shape (photos, rows, detectors).
    fn stack_results<'py, T: Element + Copy>(
        &self,
        py: Python<'py>,
        photos: Vec<Vec<T>>,
    ) -> PyResult<Bound<'py, PyArray3<T>>> {
        let row_count = photos
            .first()
            .map_or(0, |first| first.len() / self.0.detector_count());
        into_array(
            py,
            photos.concat(),
            [photos.len(), row_count, self.0.detector_count()],
        )
    }

    fn stack_matches<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Matches>,
    ) -> PyResult<MatchArrays<'py>> {
        let (scores, windows) = photos
            .into_iter()
            .map(|photo| (photo.scores, photo.windows))
            .unzip();
        Ok((
            self.stack_results(py, scores)?,
            self.stack_results(py, windows)?,
        ))
    }
}

#[pymethods]
impl PyDetectors {
    #[new]
    fn new(
        py: Python<'_>,
        weights: PyReadonlyArray2<f32>,
        segments: usize,
        odd_length: usize,
    ) -> PyResult<Self> {
        let weights = as_matrix(&weights)?;
        py.detach(|| Detectors::new(weights, segments, odd_length))
            .map(Self)
            .or_raise()
    }

    fn find_best_in_photo<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Py<PyDescriptors>>,
    ) -> PyResult<MatchArrays<'py>> {
        self.stack_matches(
            py,
            pool::try_map(py, &photos, |photo| {
                self.0.find_best_in_photo(&photo.get().0)
            })?,
        )
    }

    fn find_top_matches<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Py<PyDescriptors>>,
        limit: usize,
        overlap: f32,
    ) -> PyResult<MatchArrays<'py>> {
        self.stack_matches(
            py,
            pool::try_map(py, &photos, |photo| {
                self.0.find_top_matches(&photo.get().0, limit, overlap)
            })?,
        )
    }
}

#[pyfunction]
pub fn compute_descriptors(
    py: Python<'_>,
    photos: Vec<Py<PyWindows>>,
    projection: Option<Py<PyProjection>>,
    floor: f32,
) -> PyResult<Vec<PyDescriptors>> {
    pool::try_map(py, &photos, |windows| {
        let windows = windows.get().0.clone();
        match &projection {
            Some(projection) => {
                Descriptors::from_projection(windows, &projection.get().0, floor).map(PyDescriptors)
            }
            None => Ok(PyDescriptors(Descriptors::from_windows(windows))),
        }
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct JointFields {
    n_epochs: usize,
    learning_rate: f32,
    head_learning_rate: f32,
    dropout: f32,
    threshold: f32,
    odd_length: usize,
}

#[pyfunction]
pub fn train_detectors_jointly<'py>(
    detectors: PyReadonlyArray2<'py, f32>,
    photos: Vec<Py<PyDescriptors>>,
    labels: Vec<usize>,
    settings: JointFields,
    seed: u64,
    on_progress: Py<PyAny>,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let (py, initial) = (detectors.py(), as_matrix(&detectors)?);
    let JointFields {
        n_epochs: epoch_count,
        learning_rate,
        head_learning_rate,
        dropout,
        threshold,
        odd_length,
    } = settings;
    let settings = JointSettings {
        epoch_count,
        learning_rate,
        head_learning_rate,
        dropout,
        threshold,
        odd_length,
    };
    let photos: Vec<_> = photos.iter().map(|photo| &photo.get().0).collect();
    let mut trained = as_c_slice(&detectors)?.to_vec();
    pool::run_monitored(py, Some(on_progress), |monitor| {
        veduta_detect::train_detectors_jointly(
            &mut trained,
            &photos,
            &labels,
            &settings,
            seed,
            monitor,
        )
    })?
    .or_raise()?;
    into_array(py, trained, [initial.row_count(), initial.column_count()])
}

#[pyfunction]
pub fn suppress_non_maxima(
    py: Python<'_>,
    boxes: PyReadonlyArray2<f32>,
    scores: PyReadonlyArray1<f32>,
    overlap: f32,
    limit: usize,
) -> PyResult<Vec<usize>> {
    let (boxes, scores) = (as_rows(&boxes, 4)?.as_chunks().0, as_c_slice(&scores)?);
    Ok(py.detach(|| veduta_detect::suppress_non_maxima(boxes, scores, overlap, limit)))
}
