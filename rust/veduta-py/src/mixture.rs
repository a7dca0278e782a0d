//! Bindings for fitting mixtures and concept trees, and for inference in the occluded background
//! model.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyArray3, PyReadonlyArray2, PyReadonlyArray4};
use pyo3::prelude::*;
use veduta::schema;
use veduta_mixture::{BackgroundSettings, Initialisation, Mixture, OccludedBackground, Quadtree};

use crate::convert::{OrRaise, as_c_slice, as_rows, into_array};
use crate::{document_conversion, pool};

/// The number of histograms per parallel task.
const ROWS_PER_CHUNK: usize = 1024;

type InputMatrix<'py> = PyReadonlyArray2<'py, f32>;

#[derive(IntoPyObject)]
pub struct MixtureFields<'py> {
    weights: Bound<'py, PyArray1<f32>>,
    means: Bound<'py, PyArray2<f32>>,
    deviations: Bound<'py, PyArray2<f32>>,
    occlusion: Option<OcclusionFields<'py>>,
}

#[derive(IntoPyObject)]
struct OcclusionFields<'py> {
    peculiarity: Bound<'py, PyArray2<f32>>,
    means: Bound<'py, PyArray1<f32>>,
    deviations: Bound<'py, PyArray1<f32>>,
}

#[derive(IntoPyObject)]
pub struct FitFields<'py> {
    mixture: MixtureFields<'py>,
    free_energy: Vec<f64>,
    converged: bool,
}

#[derive(IntoPyObject)]
pub struct TreeFields<'py> {
    levels: Vec<LevelFields<'py>>,
    varying: Vec<bool>,
}

#[derive(IntoPyObject)]
struct LevelFields<'py> {
    mixture: MixtureFields<'py>,
    kept: Bound<'py, PyArray1<i32>>,
}

impl<'py> MixtureFields<'py> {
    fn new(py: Python<'py>, mixture: Mixture) -> PyResult<Self> {
        let shape = [mixture.component_count(), mixture.validate().or_raise()?];
        let occlusion = mixture.occlusion.map(|occlusion| -> PyResult<_> {
            Ok(OcclusionFields {
                peculiarity: into_array(py, occlusion.peculiarity, shape)?,
                means: occlusion.means.into_pyarray(py),
                deviations: occlusion.deviations.into_pyarray(py),
            })
        });
        Ok(Self {
            weights: mixture.weights.into_pyarray(py),
            means: into_array(py, mixture.means, shape)?,
            deviations: into_array(py, mixture.deviations, shape)?,
            occlusion: occlusion.transpose()?,
        })
    }
}

fn parse_mixture(fields: &Bound<'_, PyAny>) -> PyResult<Mixture> {
    let document = document_conversion::to_document(fields)?;
    document
        .parse("")
        .and_then(|saved: schema::Mixture| saved.load(&document.tensors))
        .or_raise()
}

/// The attributes of Python's `BackgroundSettings`.
#[derive(FromPyObject)]
pub struct SettingsAttributes {
    n_prototypes: usize,
    max_iter: usize,
    tol: f64,
    n_init: usize,
    use_masks: bool,
    min_deviation: f32,
    robust_start: bool,
}

impl SettingsAttributes {
    fn with_seed(self, seed: u64) -> BackgroundSettings {
        let Self {
            n_prototypes: prototype_count,
            max_iter,
            tol,
            n_init,
            use_masks,
            min_deviation,
            robust_start,
        } = self;
        let initialisation = if robust_start {
            Initialisation::Robust
        } else {
            Initialisation::KMeansPlusPlus
        };
        BackgroundSettings {
            prototype_count,
            max_iter,
            tol,
            n_init,
            min_deviation,
            use_masks,
            initialisation,
            seed,
        }
    }
}

#[pyfunction]
pub fn fit_vocabulary<'py>(
    descriptors: InputMatrix<'py>,
    odd_length: usize,
    count: usize,
    seed: u64,
    on_progress: Py<PyAny>,
) -> PyResult<MixtureFields<'py>> {
    let (py, dimension, rows) = (
        descriptors.py(),
        descriptors.shape()[1],
        as_c_slice(&descriptors)?,
    );
    let run_fit = |monitor: &_| {
        veduta_mixture::fit_vocabulary(rows, dimension, odd_length, count, seed, monitor)
    };
    MixtureFields::new(
        py,
        pool::run_monitored(py, Some(on_progress), run_fit)?.or_raise()?,
    )
}

/// Fits the occluded background model. If `start` is a mixture, runs EM once from its parameters.
#[pyfunction]
#[pyo3(signature = (histograms, settings, seed, on_progress, start = None))]
pub fn fit_background<'py>(
    histograms: InputMatrix<'py>,
    settings: SettingsAttributes,
    seed: u64,
    on_progress: Py<PyAny>,
    start: Option<&Bound<'py, PyAny>>,
) -> PyResult<FitFields<'py>> {
    let (py, bin_count, rows) = (
        histograms.py(),
        histograms.shape()[1],
        as_c_slice(&histograms)?,
    );
    let (settings, start) = (
        settings.with_seed(seed),
        start.map(parse_mixture).transpose()?,
    );
    let fit = pool::run_monitored(py, Some(on_progress), |monitor| match start {
        Some(start) => veduta_mixture::refine_background(rows, start, &settings, monitor),
        None => veduta_mixture::fit_background(rows, bin_count, &settings, monitor),
    });
    let fit = fit?.or_raise()?;
    Ok(FitFields {
        mixture: MixtureFields::new(py, fit.mixture)?,
        free_energy: fit.free_energy,
        converged: fit.converged,
    })
}

#[pyfunction]
pub fn estimate_deviation_floor(
    py: Python<'_>,
    histograms: InputMatrix,
    prototypes: usize,
    masks: bool,
    seed: u64,
) -> PyResult<f32> {
    let (bin_count, rows) = (histograms.shape()[1], as_c_slice(&histograms)?);
    py.detach(|| veduta_mixture::estimate_deviation_floor(rows, bin_count, prototypes, masks, seed))
        .or_raise()
}

#[pyfunction]
pub fn fit_concept_tree<'py>(
    finest: PyReadonlyArray4<'py, f32>,
    sectors: &Bound<'py, PyAny>,
    tau: f32,
    settings: SettingsAttributes,
    seed: u64,
    on_progress: Py<PyAny>,
) -> PyResult<TreeFields<'py>> {
    let (py, finest, settings) = (finest.py(), as_c_slice(&finest)?, settings.with_seed(seed));
    let shape = document_conversion::parse_fields::<schema::Cells>(sectors)?
        .as_sectors()
        .or_raise()?
        .to_tree_shape(tau);
    let tree = pool::run_monitored(py, Some(on_progress), |monitor| {
        Quadtree::fit(finest, shape, &settings, monitor)
    })?
    .or_raise()?;
    let levels = tree.levels().iter().map(|level| {
        let kept = PyArray1::from_iter(
            py,
            level.concept_prototypes.iter().map(|&index| index as i32),
        );
        Ok(LevelFields {
            mixture: MixtureFields::new(py, level.mixture.clone())?,
            kept,
        })
    });
    Ok(TreeFields {
        levels: levels.collect::<PyResult<_>>()?,
        varying: tree.varying_bins().to_vec(),
    })
}

/// Applies `function` to chunks of `histograms` in parallel. Returns the concatenated values and
/// [histograms, prototypes, bins].
fn map_histogram_chunks(
    mixture: &Bound<'_, PyAny>,
    histograms: &InputMatrix,
    function: fn(&OccludedBackground, &[f32]) -> veduta_kernels::Result<Vec<f32>>,
) -> PyResult<(Vec<f32>, [usize; 3])> {
    let model = OccludedBackground::new(&parse_mixture(mixture)?).or_raise()?;
    let (prototype_count, bin_count) = model.shape();
    let chunks: Vec<_> = as_rows(histograms, bin_count)?
        .chunks(ROWS_PER_CHUNK * bin_count)
        .collect();
    let values = pool::try_map(mixture.py(), &chunks, |chunk| function(&model, chunk))?.concat();
    Ok((values, [histograms.shape()[0], prototype_count, bin_count]))
}

#[pyfunction]
pub fn compute_log_joint<'py>(
    mixture: &Bound<'py, PyAny>,
    histograms: InputMatrix,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let (values, [row_count, prototype_count, _]) =
        map_histogram_chunks(mixture, &histograms, OccludedBackground::compute_log_joint)?;
    into_array(mixture.py(), values, [row_count, prototype_count])
}

#[pyfunction]
pub fn compute_masks<'py>(
    mixture: &Bound<'py, PyAny>,
    histograms: InputMatrix,
) -> PyResult<Bound<'py, PyArray3<f32>>> {
    let (values, shape) =
        map_histogram_chunks(mixture, &histograms, OccludedBackground::compute_masks)?;
    into_array(mixture.py(), values, shape)
}

#[pyfunction]
pub fn compute_intersection_distances<'py>(
    py: Python<'py>,
    histograms: InputMatrix,
    prototypes: InputMatrix,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let (shape, bin_count) = (
        [histograms.shape()[0], prototypes.shape()[0]],
        histograms.shape()[1],
    );
    let (histograms, prototypes) = (as_c_slice(&histograms)?, as_rows(&prototypes, bin_count)?);
    let distances = py.detach(|| {
        veduta_mixture::compute_intersection_distances(histograms, prototypes, bin_count)
    });
    into_array(py, distances.or_raise()?, shape)
}
