//! Sketch Tokens (Lim, Zitnick and Dollár 2013): contours from a random forest.
//!
//! Patches of hand-drawn boundaries are clustered into tokens: lines, corners, junctions. A forest
//! predicts, from the 35×35 window of [`Channels`] around a pixel, which token is centred there, if
//! any. The contour strength is 1 − P(background), and [`suppress_non_maxima`] thins its ridges.
//!
//! Coordinates start at zero with y down. T_r is the separable triangle filter of radius r.
//! `examples/contours.rs` trains a forest and runs it.

mod channels;
mod detect;
mod features;
mod forest;
mod gini;
mod grow;
mod pixelwise;
mod plane;
mod suppress;
mod tokens;

pub use channels::{Channels, compute_channels};
pub use detect::{detect_contours, predict_token_probabilities};
pub use features::{FEATURE_COUNT, PLANE_COUNT, RADIUS, WINDOW_SIZE};
pub use forest::{EarlyExit, Forest, LEAF, Trees};
pub use grow::{Sample, TreeSettings, grow_tree};
pub use suppress::suppress_non_maxima;
pub use tokens::{DESCRIPTOR_LENGTH, describe_patches};
