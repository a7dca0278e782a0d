//! The store of training vectors, and the fits that read it.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray2};
use pyo3::prelude::*;
use veduta::ood::OodStatistics;
use veduta_linear::{
    FeatureBlock, RidgeProblem, VectorStore, compute_held_out_similarities, fit_ridge,
};

use crate::convert::{OrRaise, as_rows, into_array};
use crate::pool;

/// Feature vectors, which are standardised when they are read.
#[pyclass(name = "VectorStore", module = "veduta._native")]
pub struct PyVectorStore(VectorStore);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct BlockFields {
    length: usize,
    weight: f64,
    equalise_variance: bool,
    supervised: bool,
}

#[derive(IntoPyObject)]
struct StandardisationFields<'py> {
    mean: Bound<'py, PyArray1<f32>>,
    scales: Bound<'py, PyArray1<f32>>,
}

#[derive(IntoPyObject)]
struct RidgeFields<'py> {
    weights: Bound<'py, PyArray2<f32>>,
    biases: Bound<'py, PyArray1<f32>>,
    held_out_scores: Bound<'py, PyArray2<f32>>,
}

#[pymethods]
impl PyVectorStore {
    /// Vectors beyond `max_bytes` of memory are written to a temporary file.
    #[new]
    fn new(blocks: Vec<BlockFields>, max_bytes: usize) -> PyResult<Self> {
        let blocks = blocks.into_iter().map(|block| FeatureBlock {
            length: block.length,
            weight: block.weight,
            equalise_variance: block.equalise_variance,
            supervised: block.supervised,
        });
        VectorStore::new(blocks.collect(), max_bytes)
            .map(Self)
            .or_raise()
    }

    fn __len__(&self) -> usize {
        self.0.row_count()
    }

    fn extend(&mut self, py: Python<'_>, vectors: PyReadonlyArray2<f32>) -> PyResult<()> {
        let row_length = self.0.row_length();
        let mut vectors = as_rows(&vectors, row_length)?.chunks(row_length);
        py.detach(|| vectors.try_for_each(|vector| self.0.push(vector)))
            .or_raise()
    }

    fn compute_standardisation<'py>(&self, py: Python<'py>) -> StandardisationFields<'py> {
        let standardisation = self.0.compute_standardisation();
        StandardisationFields {
            mean: standardisation.mean.into_pyarray(py),
            scales: standardisation.scales.into_pyarray(py),
        }
    }

    fn read_rows<'py>(
        &self,
        py: Python<'py>,
        rows: Vec<usize>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let (store, mut vectors) = (&self.0, vec![]);
        pool::run_in_pool(py, || {
            let standardisation = store.compute_standardisation();
            store.read_rows(&rows, 0..store.row_length(), &standardisation, &mut vectors)
        })?
        .or_raise()?;
        into_array(py, vectors, [rows.len(), store.row_length()])
    }

    /// Returns the (`row_count`, blocks) dot products of the first rows with the mean of the rows
    /// outside their folds.
    fn compute_held_out_similarities<'py>(
        &self,
        py: Python<'py>,
        folds: Vec<isize>,
        row_count: usize,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let folds = convert_folds(folds);
        let similarities = pool::run_monitored(py, None, |monitor| {
            compute_held_out_similarities(&self.0, &folds, row_count, monitor)
        })?
        .or_raise()?;
        let block_count = similarities.len() / row_count.max(1);
        into_array(py, similarities, [row_count, block_count])
    }

    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (*, class_count, labels, penalties, folds, is_mined, max_exact_rows, seed, on_progress))]
    fn fit_ridge<'py>(
        &self,
        py: Python<'py>,
        class_count: usize,
        labels: Vec<usize>,
        penalties: Vec<f32>,
        folds: Vec<isize>,
        is_mined: Vec<bool>,
        max_exact_rows: usize,
        seed: u64,
        on_progress: Py<PyAny>,
    ) -> PyResult<RidgeFields<'py>> {
        let folds = convert_folds(folds);
        let problem = RidgeProblem {
            class_count,
            labels: &labels,
            penalties: &penalties,
            folds: &folds,
            is_mined: &is_mined,
            max_exact_rows,
            seed,
        };
        let fit = pool::run_monitored(py, Some(on_progress), |monitor| {
            fit_ridge(&self.0, problem, monitor)
        })?
        .or_raise()?;
        Ok(RidgeFields {
            weights: into_array(py, fit.weights, [class_count, self.0.row_length()])?,
            biases: fit.biases.into_pyarray(py),
            held_out_scores: into_array(py, fit.held_out_scores, [labels.len(), class_count])?,
        })
    }
}

/// A negative fold, which marks a row that is never held out, becomes `None`.
fn convert_folds(folds: Vec<isize>) -> Vec<Option<usize>> {
    folds.into_iter().map(|fold| fold.try_into().ok()).collect()
}

/// Returns the in-distribution score of each row of `scores` and `similarities`, exactly as a
/// fitted stage computes it.
#[pyfunction]
pub fn compute_in_distribution_scores<'py>(
    scores: PyReadonlyArray2<'py, f32>,
    similarities: PyReadonlyArray2<f32>,
    centres: Vec<f32>,
    spreads: Vec<f32>,
    score_spread: f64,
) -> PyResult<Bound<'py, PyArray1<f32>>> {
    let statistics = OodStatistics {
        centres: &centres,
        spreads: &spreads,
        score_spread,
    };
    let (class_count, encoder_count) = (scores.shape()[1].max(1), centres.len().max(1));
    let results = as_rows(&scores, class_count)?
        .chunks(class_count)
        .zip(as_rows(&similarities, encoder_count)?.chunks(encoder_count))
        .map(|(scores, similarities)| {
            statistics.compute_in_distribution_score(scores, similarities)
        });
    Ok(PyArray1::from_iter(scores.py(), results))
}
