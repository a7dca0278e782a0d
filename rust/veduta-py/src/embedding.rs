//! Embeddings, and smoothing over neighbours. Each call runs on the calling thread.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use veduta::embedding::{self, Embedding, NeighbourGraph};

use crate::convert::{OrRaise, as_c_slice, as_rows, into_array};
use crate::file::PyDocument;

type InputRows<'py> = PyReadonlyArray2<'py, f32>;
type OutputRows<'py, T> = PyResult<Bound<'py, PyArray2<T>>>;

/// A validated `schema::Embedding`.
#[pyclass(frozen, name = "Embedding", module = "veduta._native")]
pub struct PyEmbedding(Embedding);

#[pymethods]
impl PyEmbedding {
    #[new]
    fn new(
        py: Python<'_>,
        document: &PyDocument,
        feature_length: usize,
        extra_length: usize,
    ) -> PyResult<Self> {
        let (saved, tensors) = (document.0.parse("").or_raise()?, &document.0.tensors);
        py.detach(|| Embedding::new(&saved, tensors, feature_length, extra_length))
            .map(Self)
            .or_raise()
    }

    #[getter]
    fn length(&self) -> usize {
        self.0.length()
    }

    fn embed_batch<'py>(
        &self,
        py: Python<'py>,
        vectors: InputRows,
        extras: InputRows,
    ) -> OutputRows<'py, i8> {
        let shape = [vectors.shape()[0], self.0.length()];
        let vectors = as_rows(&vectors, self.0.feature_length())?;
        let extras = as_rows(&extras, self.0.extra_length())?;
        let embeddings = py.detach(|| self.0.embed_batch(vectors, extras));
        into_array(py, embeddings.or_raise()?, shape)
    }

    fn embed_sketches<'py>(
        &self,
        py: Python<'py>,
        sketches: InputRows,
        extras: InputRows,
    ) -> OutputRows<'py, i8> {
        let shape = [sketches.shape()[0], self.0.length()];
        let sketches = as_rows(&sketches, self.0.sketch_width())?;
        let extras = as_rows(&extras, self.0.extra_length())?;
        let embeddings = py.detach(|| self.0.embed_sketches(sketches.to_vec(), extras));
        into_array(py, embeddings.or_raise()?, shape)
    }

    fn embed_extra<'py>(
        &self,
        py: Python<'py>,
        extra: PyReadonlyArray1<f32>,
    ) -> PyResult<Bound<'py, PyArray1<i8>>> {
        let embedding = self.0.embed_extra(as_c_slice(&extra)?).or_raise()?;
        Ok(embedding.into_pyarray(py))
    }
}

/// Unit anchor vectors, each smoothed over its nearest anchors.
#[pyclass(frozen, name = "NeighbourGraph", module = "veduta._native")]
pub struct PyNeighbourGraph(NeighbourGraph);

#[pymethods]
impl PyNeighbourGraph {
    #[new]
    #[pyo3(signature = (anchors, neighbour_count = None))]
    fn new(py: Python<'_>, anchors: InputRows, neighbour_count: Option<usize>) -> PyResult<Self> {
        let (dimension, anchors) = (anchors.shape()[1], as_c_slice(&anchors)?);
        py.detach(|| NeighbourGraph::fit(anchors, dimension, neighbour_count))
            .map(Self)
            .or_raise()
    }

    #[getter]
    fn neighbourhoods<'py>(&self, py: Python<'py>) -> OutputRows<'py, f32> {
        let (neighbourhoods, dimension) = (self.0.neighbourhoods(), self.0.dimension());
        let shape = [neighbourhoods.len() / dimension, dimension];
        into_array(py, neighbourhoods, shape)
    }

    fn smooth_over_neighbours<'py>(
        &self,
        py: Python<'py>,
        vectors: InputRows,
        self_weight: f32,
    ) -> OutputRows<'py, f32> {
        let shape = [vectors.shape()[0], 2 * self.0.dimension()];
        let vectors = as_rows(&vectors, self.0.dimension())?;
        let smoothed = py.detach(|| self.0.smooth_over_neighbours(vectors, self_weight));
        into_array(py, smoothed.or_raise()?, shape)
    }
}

#[pyfunction]
pub fn compute_count_sketch<'py>(
    py: Python<'py>,
    vectors: InputRows,
    gains: PyReadonlyArray1<f32>,
    width: usize,
) -> OutputRows<'py, f32> {
    let shape = [vectors.shape()[0], width];
    let (vectors, gains) = (as_rows(&vectors, gains.len())?, as_c_slice(&gains)?);
    let sketches = py.detach(|| embedding::compute_count_sketch(vectors, gains, width));
    into_array(py, sketches.or_raise()?, shape)
}
