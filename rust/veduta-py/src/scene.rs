//! The fitted scene model.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use veduta::encoders::Attribution;
use veduta::{Answer, SceneModel, Stage, TrainingRecord};

use crate::convert::{OrRaise, as_c_slice, as_rows, into_array, into_box_array};
use crate::extractor::{PyFeatureExtractor, SectorFields};
use crate::file::PyDocument;
use crate::photo::PyPhoto;
use crate::stage::PyStage;
use crate::{document_conversion, pool};

/// A model that classifies and explains photos.
#[pyclass(frozen, name = "SceneModel", module = "veduta._native")]
pub struct PySceneModel(pub SceneModel);

#[derive(IntoPyObject)]
struct AnswerFields<'py> {
    class_index: usize,
    runner_up: usize,
    confidence: f64,
    scores: Bound<'py, PyArray1<f32>>,
    probabilities: Bound<'py, PyArray1<f64>>,
    reason: Option<String>,
    stage: usize,
}

#[derive(IntoPyObject)]
struct ExplanationFields<'py> {
    answer: AnswerFields<'py>,
    class_index: usize,
    score: f32,
    bias: f32,
    parts: Vec<AttributionFields<'py>>,
}

#[derive(IntoPyObject)]
struct AttributionFields<'py> {
    family: &'static str,
    boxes: Bound<'py, PyArray2<f32>>,
    contributions: Bound<'py, PyArray1<f32>>,
    patches: Option<PatchMatchFields<'py>>,
    concepts: Option<ConceptFields<'py>>,
}

#[derive(IntoPyObject)]
struct PatchMatchFields<'py> {
    classes: Bound<'py, PyArray1<usize>>,
    boxes: Bound<'py, PyArray2<f32>>,
    evidence: Bound<'py, PyArray1<f32>>,
}

#[derive(IntoPyObject)]
struct ConceptFields<'py> {
    sectors: SectorFields<'py>,
    evidence: Bound<'py, PyArray1<f32>>,
}

impl<'py> AnswerFields<'py> {
    fn new(py: Python<'py>, answer: Answer) -> Self {
        Self {
            class_index: answer.class,
            runner_up: answer.runner_up,
            confidence: answer.confidence(),
            scores: answer.scores.into_pyarray(py),
            probabilities: answer.probabilities.into_pyarray(py),
            reason: answer.doubt.map(|doubt| doubt.to_string()),
            stage: answer.stage,
        }
    }
}

impl<'py> AttributionFields<'py> {
    fn new(py: Python<'py>, (family, part): (&'static str, Attribution)) -> PyResult<Self> {
        let patches = part.patches.map(|matches| -> PyResult<_> {
            Ok(PatchMatchFields {
                classes: PyArray1::from_iter(py, matches.iter().map(|patch| patch.class)),
                boxes: into_box_array(py, matches.iter().map(|patch| patch.best_box).collect())?,
                evidence: PyArray1::from_iter(py, matches.iter().map(|patch| patch.evidence)),
            })
        });
        let concepts = part.concepts.map(|concepts| -> PyResult<_> {
            Ok(ConceptFields {
                sectors: SectorFields::new(py, concepts.sectors)?,
                evidence: concepts.evidence.into_pyarray(py),
            })
        });
        Ok(Self {
            family,
            boxes: into_box_array(py, part.boxes)?,
            contributions: part.contributions.into_pyarray(py),
            patches: patches.transpose()?,
            concepts: concepts.transpose()?,
        })
    }
}

#[pymethods]
impl PySceneModel {
    #[new]
    fn new(py: Python<'_>, document: &PyDocument) -> PyResult<Self> {
        py.detach(|| SceneModel::from_document(&document.0))
            .map(Self)
            .or_raise()
    }

    #[staticmethod]
    fn from_stages(
        py: Python<'_>,
        classes: &Bound<'_, PyAny>,
        stages: Vec<Py<PyStage>>,
        summary: &Bound<'_, PyAny>,
        digests: PyReadonlyArray2<u8>,
        labels: PyReadonlyArray1<i32>,
    ) -> PyResult<Self> {
        let classes = document_conversion::parse_fields(classes)?;
        let training = TrainingRecord {
            summary: document_conversion::parse_fields(summary)?,
            digests: as_c_slice(&digests)?,
            labels: as_c_slice(&labels)?,
        };
        py.detach(|| SceneModel::from_stages(classes, clone_stages(&stages), training))
            .map(Self)
            .or_raise()
    }

    fn with_stages(&self, stages: Vec<Py<PyStage>>) -> PyResult<Self> {
        self.0
            .with_stages(clone_stages(&stages))
            .map(Self)
            .or_raise()
    }

    fn with_new_identity(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| self.0.with_new_identity())
            .map(Self)
            .or_raise()
    }

    #[getter]
    fn document(&self) -> PyDocument {
        PyDocument(self.0.document().clone())
    }

    #[getter]
    fn stages(&self) -> Vec<PyStage> {
        self.0.stages().iter().cloned().map(PyStage).collect()
    }

    /// The feature extractor of each stage.
    #[getter]
    fn extractors(&self) -> Vec<PyFeatureExtractor> {
        let stages = self.0.stages().iter();
        stages
            .map(|stage| PyFeatureExtractor(stage.features().clone()))
            .collect()
    }

    /// Returns the (classes, features) weights of the stage at `stage_index`, dequantised.
    fn get_weights<'py>(
        &self,
        py: Python<'py>,
        stage_index: usize,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let stage = self.0.stages().get(stage_index);
        let stage = stage.ok_or_else(|| PyIndexError::new_err("no such stage"))?;
        let shape = [stage.class_count(), stage.features().length()];
        into_array(py, stage.weights(), shape)
    }

    fn classify_batch<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Py<PyPhoto>>,
    ) -> PyResult<Vec<AnswerFields<'py>>> {
        let photos: Vec<_> = photos.iter().map(|photo| &photo.get().0).collect();
        let photos_per_thread = photos.len().div_ceil(pool::get_threads()).max(1);
        let batches: Vec<_> = photos.chunks(photos_per_thread).collect();
        let answers = pool::try_map(py, &batches, |batch| self.0.classify_batch(batch))?;
        let answers = answers.into_iter().flatten();
        Ok(answers
            .map(|answer| AnswerFields::new(py, answer))
            .collect())
    }

    /// Returns the first stage's (vectors, classes) probabilities for its feature `vectors`.
    fn compute_probabilities<'py>(
        &self,
        py: Python<'py>,
        vectors: PyReadonlyArray2<f32>,
    ) -> PyResult<Bound<'py, PyArray2<f64>>> {
        let stage = &self.0.stages()[0];
        let feature_count = stage.features().length();
        let vectors: Vec<_> = as_rows(&vectors, feature_count)?
            .chunks(feature_count)
            .collect();
        let scores = py.detach(|| stage.compute_scores(&vectors)).or_raise()?;
        let probabilities = scores
            .chunks(stage.class_count())
            .flat_map(|scores| stage.compute_probabilities(scores));
        into_array(
            py,
            probabilities.collect(),
            [vectors.len(), stage.class_count()],
        )
    }

    fn explain_photo<'py>(
        &self,
        py: Python<'py>,
        photo: &PyPhoto,
        label: Option<usize>,
        versus: Option<usize>,
    ) -> PyResult<ExplanationFields<'py>> {
        let explanation = py
            .detach(|| self.0.explain(&photo.0, label, versus))
            .or_raise()?;
        Ok(ExplanationFields {
            answer: AnswerFields::new(py, explanation.answer),
            class_index: explanation.class,
            score: explanation.score,
            bias: explanation.bias,
            parts: explanation
                .parts
                .into_iter()
                .map(|part| AttributionFields::new(py, part))
                .collect::<PyResult<_>>()?,
        })
    }
}

fn clone_stages(stages: &[Py<PyStage>]) -> Vec<Stage> {
    stages.iter().map(|stage| stage.get().0.clone()).collect()
}
