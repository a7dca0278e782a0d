//! Bindings for Sketch Tokens: channels, forest training and inference, and suppression.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyArray3, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rayon::prelude::*;
use veduta_contour::{
    Channels, DESCRIPTOR_LENGTH, EarlyExit, Forest, PLANE_COUNT, RADIUS, Sample, TreeSettings,
    Trees,
};

use crate::convert::{OrRaise, as_c_slice, into_array};
use crate::image::to_image_view;
use crate::pool;

type Vector<'py, T> = Bound<'py, PyArray1<T>>;

#[derive(IntoPyObject)]
pub struct TreeFields<'py> {
    features: Vector<'py, u16>,
    thresholds: Vector<'py, i16>,
    leaf_sizes: Vector<'py, u8>,
    leaf_classes: Vector<'py, u8>,
    leaf_counts: Vector<'py, u8>,
}

fn as_channels<'a>(planes: &'a PyReadonlyArray3<'_, u8>) -> PyResult<Channels<'a>> {
    Channels::new(
        as_c_slice(planes)?,
        planes.shape()[2].saturating_sub(2 * RADIUS),
    )
    .or_raise()
}

/// Returns the byte planes of a photo, of shape (height + 34, 29, width + 34).
#[pyfunction]
pub fn compute_contour_channels<'py>(
    py: Python<'py>,
    pixels: PyReadonlyArray3<'py, u8>,
) -> PyResult<Bound<'py, PyArray3<u8>>> {
    let photo = to_image_view(&pixels)?;
    let planes = py.detach(|| veduta_contour::compute_channels(photo));
    into_array(
        py,
        planes,
        (
            photo.height() + 2 * RADIUS,
            PLANE_COUNT,
            photo.width() + 2 * RADIUS,
        ),
    )
}

/// Returns one descriptor per binary 35×35 patch.
#[pyfunction]
pub fn describe_boundary_patches<'py>(
    py: Python<'py>,
    patches: PyReadonlyArray3<'py, u8>,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let bytes = as_c_slice(&patches)?;
    let descriptors = py
        .detach(|| veduta_contour::describe_patches(bytes))
        .or_raise()?;
    into_array(py, descriptors, (patches.shape()[0], DESCRIPTOR_LENGTH))
}

/// Grows one tree per `(seed, samples)` of `jobs`. A row of `samples` is (photo, y, x, class).
#[pyfunction]
pub fn grow_contour_trees<'py>(
    py: Python<'py>,
    channels: Vec<PyReadonlyArray3<'py, u8>>,
    jobs: Vec<(u64, PyReadonlyArray2<'py, u32>)>,
    features_per_node: usize,
    min_leaf: usize,
    contour_weight: f32,
) -> PyResult<Vec<TreeFields<'py>>> {
    let photos = channels
        .iter()
        .map(as_channels)
        .collect::<PyResult<Vec<_>>>()?;
    let mut tasks = Vec::new();
    for (seed, rows) in &jobs {
        if rows.shape()[1] != 4 {
            return Err(PyValueError::new_err("a sample is (photo, y, x, class)"));
        }
        let build_sample = |&[photo, y, x, class]: &[u32; 4]| Sample {
            photo: photo as usize,
            x: x as usize,
            y: y as usize,
            class: class.try_into().unwrap_or(u8::MAX),
        };
        let samples: Vec<Sample> = as_c_slice(rows)?
            .as_chunks()
            .0
            .iter()
            .map(build_sample)
            .collect();
        tasks.push((
            samples,
            TreeSettings {
                features_per_node,
                min_samples_leaf: min_leaf,
                contour_weight,
                seed: *seed,
            },
        ));
    }
    let trees = pool::run_monitored(py, None, |monitor| {
        let grow = |(samples, settings): &(Vec<_>, _)| {
            veduta_contour::grow_tree(&photos, samples, *settings, monitor)
        };
        tasks.par_iter().map(grow).collect::<Result<Vec<_>, _>>()
    })?;
    let to_fields = |tree: Trees| TreeFields {
        features: tree.features.into_pyarray(py),
        thresholds: tree.thresholds.into_pyarray(py),
        leaf_sizes: tree.leaf_sizes.into_pyarray(py),
        leaf_classes: tree.leaf_classes.into_pyarray(py),
        leaf_counts: tree.leaf_counts.into_pyarray(py),
    };
    Ok(trees.or_raise()?.into_iter().map(to_fields).collect())
}

/// Applies non-maximum suppression to a contour map.
#[pyfunction]
pub fn suppress_contours<'py>(
    py: Python<'py>,
    map: PyReadonlyArray2<'py, f32>,
) -> PyResult<Bound<'py, PyArray2<f32>>> {
    let (strengths, shape) = (as_c_slice(&map)?, map.dims());
    let maxima = pool::run_in_pool(py, || {
        veduta_contour::suppress_non_maxima(strengths, shape[1])
    })?;
    into_array(py, maxima.or_raise()?, shape)
}

/// Validated trees, packed for evaluation.
#[pyclass(frozen, module = "veduta._native")]
pub struct ContourForest(Forest);

#[pymethods]
impl ContourForest {
    #[new]
    fn new(
        tokens: usize,
        features: PyReadonlyArray1<u16>,
        thresholds: PyReadonlyArray1<i16>,
        leaf_sizes: PyReadonlyArray1<u8>,
        leaf_classes: PyReadonlyArray1<u8>,
        leaf_counts: PyReadonlyArray1<u8>,
    ) -> PyResult<Self> {
        let trees = Trees {
            features: as_c_slice(&features)?.to_vec(),
            thresholds: as_c_slice(&thresholds)?.to_vec(),
            leaf_sizes: as_c_slice(&leaf_sizes)?.to_vec(),
            leaf_classes: as_c_slice(&leaf_classes)?.to_vec(),
            leaf_counts: as_c_slice(&leaf_counts)?.to_vec(),
        };
        Forest::new(&trees, tokens).map(Self).or_raise()
    }

    /// Returns the contour map, averaged over `scales`. An early exit is (tree count, minimum
    /// vote).
    fn detect_contours<'py>(
        &self,
        py: Python<'py>,
        pixels: PyReadonlyArray3<'py, u8>,
        scales: Vec<f32>,
        shortcut: Option<(usize, f32)>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let photo = to_image_view(&pixels)?;
        let early_exit = shortcut.map(|(tree_count, min_mean_vote)| EarlyExit {
            tree_count,
            min_mean_vote,
        });
        let map = pool::run_monitored(py, None, |monitor| {
            veduta_contour::detect_contours(&self.0, photo, &scales, early_exit, monitor)
        })?;
        into_array(py, map.or_raise()?, (photo.height(), photo.width()))
    }

    /// Returns each token's probability, then the background's, at every `step`-th pixel and row.
    fn predict_token_probabilities<'py>(
        &self,
        py: Python<'py>,
        pixels: PyReadonlyArray3<'py, u8>,
        step: usize,
    ) -> PyResult<Bound<'py, PyArray3<f32>>> {
        let photo = to_image_view(&pixels)?;
        let grid = pool::run_monitored(py, None, |monitor| {
            veduta_contour::predict_token_probabilities(&self.0, photo, step, monitor)
        })?
        .or_raise()?;
        into_array(
            py,
            grid,
            (
                photo.height().div_ceil(step),
                photo.width().div_ceil(step),
                self.0.class_count(),
            ),
        )
    }

    /// Returns the mean vote of all trees on precomputed `planes`, at every `step`-th pixel and
    /// row.
    fn predict_strengths<'py>(
        &self,
        py: Python<'py>,
        planes: PyReadonlyArray3<'py, u8>,
        step: usize,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let channels = as_channels(&planes)?;
        let grid = py
            .detach(|| self.0.predict_strengths(channels, step, None))
            .or_raise()?;
        let (width, height) = channels.size();
        into_array(py, grid, (height.div_ceil(step), width.div_ceil(step)))
    }
}
