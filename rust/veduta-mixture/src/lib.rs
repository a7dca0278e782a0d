//! Mixtures of diagonal Gaussians, fitted by expectation–maximisation (EM), and the encodings based
//! on them.
//!
//! Two models have the same parameter type, [`Mixture`], and the same maximisation step:
//!
//! - the occluded background model ([`OccludedBackground`], [`fit_background`]), on which the
//!   concept [`Quadtree`] is based;
//! - the vocabulary of [`FisherVectors`] ([`Gaussians`], [`fit_vocabulary`]).
//!
//! Fits run on the current rayon pool, and their results are independent of its thread count. See
//! `examples/masks.rs`.

mod concepts;
mod em;
mod fisher;
mod gaussians;
mod initialisation;
mod mixture;
mod occluded;
mod posteriors;
mod quadtree;
mod statistics;

pub use concepts::{SoftLabelSettings, compute_intersection_distances, convert_to_soft_labels};
pub use em::{
    BackgroundFit, BackgroundSettings, Initialisation, fit_background, fit_vocabulary,
    refine_background,
};
pub use fisher::FisherVectors;
pub use gaussians::Gaussians;
pub use initialisation::estimate_deviation_floor;
pub use mixture::{Mixture, Occlusion};
pub use occluded::OccludedBackground;
pub use quadtree::{HistogramPart, Quadtree, TreeLabels, TreeLevel, TreeShape};
pub use statistics::{Moments, Statistics};
