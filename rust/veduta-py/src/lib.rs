//! `veduta._native`: each function converts its arguments, releases the GIL, makes one call into
//! another crate and converts the result. Structs named `…Fields` cross as dictionaries.
//! `python/veduta/_native.pyi` lists the signatures.

use pyo3::prelude::*;

mod bsds;
mod contour;
mod convert;
mod detect;
mod document_conversion;
mod embedding;
mod extractor;
mod file;
mod fingerprint;
mod head;
mod image;
mod linear;
mod mixture;
mod photo;
mod pool;
mod scene;
mod segmentation;
mod stage;
mod windows;

#[pymodule]
mod _native {
    use pyo3::prelude::*;
    use veduta_kernels::isa;

    #[pymodule_export]
    use crate::bsds::count_boundary_matches;
    #[pymodule_export]
    use crate::contour::{
        ContourForest, compute_contour_channels, describe_boundary_patches, grow_contour_trees,
        suppress_contours,
    };
    #[pymodule_export]
    use crate::detect::{
        PyDescriptors, PyDetectors, compute_descriptors, suppress_non_maxima,
        train_detectors_jointly,
    };
    #[pymodule_export]
    use crate::embedding::{PyEmbedding, PyNeighbourGraph, compute_count_sketch};
    #[pymodule_export]
    use crate::extractor::PyFeatureExtractor;
    #[pymodule_export]
    use crate::file::PyDocument;
    #[pymodule_export]
    use crate::fingerprint::{
        JpegLayout, compute_edge_signature, compute_fingerprint, compute_thumbnail,
        decode_jpeg_block_means, find_near_duplicates, find_same_views, parse_jpeg_layout,
    };
    #[pymodule_export]
    use crate::head::{PyVectorStore, compute_in_distribution_scores};
    #[pymodule_export]
    use crate::image::{compute_hog, compute_hsv_histograms, paint_boxes, resize_image};
    #[pymodule_export]
    use crate::linear::{
        PyPackedMatrix, compute_cosines, compute_gram, fit_exemplars, multiply_matrices,
    };
    #[pymodule_export]
    use crate::mixture::{
        compute_intersection_distances, compute_log_joint, compute_masks, estimate_deviation_floor,
        fit_background, fit_concept_tree, fit_vocabulary,
    };
    #[pymodule_export]
    use crate::photo::{PyPhoto, extract_windows};
    #[pymodule_export]
    use crate::pool::{count_available_cores, get_threads, set_threads};
    #[pymodule_export]
    use crate::scene::PySceneModel;
    #[pymodule_export]
    use crate::segmentation::{
        PyMosaicChunk, PyMosaicSegmenter, PyRegionExample, PyRegionModel, compute_region_summaries,
        fit_region_network, initialise_region_network,
    };
    #[pymodule_export]
    use crate::stage::PyStage;
    #[pymodule_export]
    use crate::windows::{PyProjection, PyWindows};

    #[pymodule_export]
    const FORMAT_VERSION: u64 = veduta::file::FORMAT_VERSION;

    /// Returns the name of the instruction set that the kernels use.
    #[pyfunction]
    fn get_instruction_set() -> &'static str {
        isa::get_level_name(isa::get_level())
    }

    #[pymodule_init]
    fn initialise_module(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        // The module is private, so its stub need not list every name twice.
        module.delattr("__all__")
    }
}
