//! The feature extractor, and the descriptions of its encoders.

use std::sync::Arc;

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use veduta::FeatureExtractor;
use veduta::encoders::{ConceptDescription, PatchDescription, SectorLabels};

use crate::convert::{OrRaise, into_array, into_box_array, to_signed_indices};
use crate::document_conversion::to_numpy;
use crate::file::PyDocument;
use crate::photo::PyPhoto;
use crate::pool;

/// A preprocessing, and the encoders that share it.
#[pyclass(frozen, name = "FeatureExtractor", module = "veduta._native")]
pub struct PyFeatureExtractor(pub Arc<FeatureExtractor>);

#[derive(IntoPyObject)]
struct EncoderFields<'py> {
    family: &'static str,
    length: usize,
    patches: Option<PatchFields<'py>>,
    has_concepts: bool,
}

#[derive(IntoPyObject)]
struct PatchFields<'py> {
    classes: Bound<'py, PyAny>,
    example_photos: Bound<'py, PyAny>,
    example_boxes: Bound<'py, PyAny>,
    orientation_weights: Option<Bound<'py, PyAny>>,
}

#[derive(IntoPyObject)]
struct ConceptFields<'py> {
    names: Vec<String>,
    part_ends: Vec<usize>,
    prototypes: Bound<'py, PyArray2<f32>>,
    peculiarity: Bound<'py, PyArray2<f32>>,
    varying_bins: Bound<'py, PyArray1<bool>>,
    levels: Bound<'py, PyArray1<isize>>,
}

#[derive(IntoPyObject)]
pub struct SectorFields<'py> {
    labels: Bound<'py, PyArray2<isize>>,
    fit_scores: Bound<'py, PyArray2<f32>>,
    levels: Bound<'py, PyArray2<isize>>,
}

impl<'py> PatchFields<'py> {
    fn new(py: Python<'py>, patches: PatchDescription) -> PyResult<Self> {
        Ok(Self {
            classes: to_numpy(py, patches.classes.tensor())?,
            example_photos: to_numpy(py, patches.example_photos.tensor())?,
            example_boxes: to_numpy(py, patches.example_boxes.tensor())?,
            orientation_weights: patches
                .orientation_weights
                .map(|orientation_weights| to_numpy(py, &orientation_weights))
                .transpose()?,
        })
    }
}

impl<'py> ConceptFields<'py> {
    fn new(py: Python<'py>, concepts: ConceptDescription) -> PyResult<Self> {
        let to_matrix = |values: Vec<f32>| {
            let bins = values.len() / concepts.concept_count;
            into_array(py, values, [concepts.concept_count, bins])
        };
        Ok(Self {
            names: concepts.names,
            part_ends: concepts.parts.iter().map(|part| part.bins.end).collect(),
            prototypes: to_matrix(concepts.prototypes)?,
            peculiarity: to_matrix(concepts.peculiarity)?,
            varying_bins: concepts.varying_bins.into_pyarray(py),
            levels: to_signed_indices(concepts.levels).into_pyarray(py),
        })
    }
}

impl<'py> SectorFields<'py> {
    pub fn new(py: Python<'py>, sectors: SectorLabels) -> PyResult<Self> {
        Ok(Self {
            labels: into_array(py, to_signed_indices(sectors.labels), sectors.shape)?,
            fit_scores: into_array(py, sectors.fit_scores, sectors.shape)?,
            levels: into_array(py, to_signed_indices(sectors.levels), sectors.shape)?,
        })
    }
}

#[pymethods]
impl PyFeatureExtractor {
    /// Loads the extractor at the JSON `pointer` in `document`.
    #[new]
    fn new(py: Python<'_>, document: &PyDocument, pointer: &str) -> PyResult<Self> {
        let extractor =
            py.detach(|| FeatureExtractor::new(&document.0.parse(pointer)?, &document.0.tensors));
        Ok(Self(extractor.or_raise()?.into()))
    }

    #[getter]
    fn length(&self) -> usize {
        self.0.length()
    }

    fn describe_encoders<'py>(&self, py: Python<'py>) -> PyResult<Vec<EncoderFields<'py>>> {
        let describe_encoder = |(encoder, _): (&dyn veduta::encoders::Encoder, _)| {
            Ok(EncoderFields {
                family: encoder.family(),
                length: encoder.length(),
                patches: encoder
                    .describe_patches()
                    .map(|patches| PatchFields::new(py, patches))
                    .transpose()?,
                has_concepts: encoder.vocabulary().is_some(),
            })
        };
        self.0.encoders().map(describe_encoder).collect()
    }

    fn describe_vocabularies<'py>(&self, py: Python<'py>) -> PyResult<Vec<ConceptFields<'py>>> {
        self.0
            .describe_concepts()
            .into_iter()
            .map(|concepts| ConceptFields::new(py, concepts))
            .collect()
    }

    fn encode_batch<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Py<PyPhoto>>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let length = self.0.length();
        let mut vectors = vec![0.0; photos.len() * length];
        let jobs = photos
            .iter()
            .zip(vectors.chunks_exact_mut(length))
            .collect();
        pool::try_map_owned(py, jobs, |(photo, output)| {
            self.0.encode_into(&photo.get().0, output)
        })?;
        into_array(py, vectors, [photos.len(), length])
    }

    /// Labels each photo's sectors with the vocabulary at `vocabulary_index`.
    fn label_sectors<'py>(
        &self,
        py: Python<'py>,
        photos: Vec<Py<PyPhoto>>,
        vocabulary_index: usize,
    ) -> PyResult<Vec<SectorFields<'py>>> {
        let vocabulary = self.get_vocabulary(vocabulary_index)?;
        let results = pool::try_map(py, &photos, |photo| {
            vocabulary.label_sectors(&photo.get().0)
        })?;
        results
            .into_iter()
            .map(|sectors| SectorFields::new(py, sectors))
            .collect()
    }

    fn find_matches<'py>(
        &self,
        py: Python<'py>,
        photo: &PyPhoto,
        encoder: usize,
        detector: usize,
        limit: usize,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let encoder = self.0.encoders().nth(encoder);
        let (encoder, _) = encoder.ok_or_else(|| PyValueError::new_err("no such encoder"))?;
        let boxes = py.detach(|| encoder.find_matches(&photo.0, detector, limit));
        into_box_array(py, boxes.or_raise()?)
    }

    fn back_project<'py>(
        &self,
        py: Python<'py>,
        photo: &PyPhoto,
        concept: Option<usize>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (vocabulary, image) = (self.get_vocabulary(0)?, photo.0.pixels());
        let salience = py
            .detach(|| vocabulary.back_project(&photo.0, concept))
            .or_raise()?;
        into_array(py, salience, [image.height(), image.width()])
    }
}

impl PyFeatureExtractor {
    fn get_vocabulary(&self, index: usize) -> PyResult<&dyn veduta::encoders::Vocabulary> {
        self.0
            .vocabularies()
            .nth(index)
            .ok_or_else(|| PyValueError::new_err("the model has no such concepts"))
    }
}
