//! The constructors of a model's stages.

use numpy::{PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use veduta::ood::OodStatistics;
use veduta::{CalibrationParameters, HeadParameters, OodParameters, Stage};

use crate::convert::{OrRaise, as_c_slice};
use crate::file::PyDocument;

/// An immutable stage. Each method returns a new one that shares the unchanged arrays.
#[pyclass(frozen, name = "Stage", module = "veduta._native")]
pub struct PyStage(pub Stage);

/// The attributes of `veduta.model.ood.OodDetector`.
#[derive(FromPyObject)]
struct OodDetectorAttributes {
    centres: Vec<f32>,
    spreads: Vec<f32>,
    score_spread: f64,
    thresholds: Vec<f32>,
}

impl PyStage {
    /// Runs `constructor` without the GIL.
    fn from_constructor(
        py: Python<'_>,
        constructor: impl FnOnce() -> veduta::Result<Stage> + Send,
    ) -> PyResult<Self> {
        py.detach(constructor).map(Self).or_raise()
    }
}

#[pymethods]
impl PyStage {
    #[new]
    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (
        extractor, *, weights, biases, offsets = None, inverse_temperature, min_confidence,
        min_structure, feature_mean, ood_detector = None,
    ))]
    fn new(
        py: Python<'_>,
        extractor: &PyDocument,
        weights: PyReadonlyArray2<f32>,
        biases: PyReadonlyArray1<f32>,
        offsets: Option<PyReadonlyArray1<f32>>,
        inverse_temperature: f64,
        min_confidence: f64,
        min_structure: f64,
        feature_mean: PyReadonlyArray1<f32>,
        ood_detector: Option<OodDetectorAttributes>,
    ) -> PyResult<Self> {
        let head = HeadParameters {
            weights: as_c_slice(&weights)?,
            biases: as_c_slice(&biases)?,
            offsets: offsets.as_ref().map(as_c_slice).transpose()?,
        };
        let calibration = CalibrationParameters {
            inverse_temperature,
            min_confidence,
            min_structure,
        };
        let ood = OodParameters {
            feature_mean: as_c_slice(&feature_mean)?,
            detector: ood_detector.as_ref().map(|detector| {
                let statistics = OodStatistics {
                    centres: &detector.centres,
                    spreads: &detector.spreads,
                    score_spread: detector.score_spread,
                };
                (statistics, &detector.thresholds[..])
            }),
        };
        Self::from_constructor(py, || Stage::new(&extractor.0, head, calibration, ood))
    }

    #[getter]
    fn min_confidence(&self) -> f64 {
        self.0.calibration().min_confidence
    }

    fn quantise_head(&self, py: Python<'_>) -> PyResult<Self> {
        Self::from_constructor(py, || self.0.quantise_head())
    }

    fn centre_features(&self, feature_mean: PyReadonlyArray1<f32>) -> PyResult<Self> {
        let mean = as_c_slice(&feature_mean)?;
        Self::from_constructor(feature_mean.py(), || self.0.centre_features(mean))
    }

    fn with_cascade_threshold(&self, py: Python<'_>, threshold: f64) -> PyResult<Self> {
        Self::from_constructor(py, || self.0.with_cascade_threshold(threshold))
    }

    fn with_background(
        &self,
        py: Python<'_>,
        weights: PyReadonlyArray1<f32>,
        bias: f64,
    ) -> PyResult<Self> {
        let weights = as_c_slice(&weights)?;
        Self::from_constructor(py, || self.0.with_background(weights, bias))
    }

    fn with_unseen_classes(&self, py: Python<'_>, classes: Vec<usize>) -> PyResult<Self> {
        Self::from_constructor(py, || self.0.with_unseen_classes(&classes))
    }

    fn expand_classes(
        &self,
        py: Python<'_>,
        class_indices: Vec<usize>,
        class_count: u16,
        min_confidence: f64,
    ) -> PyResult<Self> {
        Self::from_constructor(py, || {
            self.0
                .expand_classes(&class_indices, class_count.into(), min_confidence)
        })
    }
}
