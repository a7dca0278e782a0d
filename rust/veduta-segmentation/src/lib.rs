//! Semantic segmentation: assigns a class to each pixel of a photo.
//!
//! ```text
//! pixels → NetworkInput (8×8-pixel cells) → Network → LabelGrid → upsample_labels → pixel labels
//! ```
//!
//! [`fit_network`] trains the network on photos with masks. For a mosaic, [`unmix_scores`] computes
//! the [`LabelGrid`] instead, from a classifier's scores on overlapping windows.

mod augmentation;
mod fit;
mod inputs;
mod network;
mod pooling;
mod unmixing;
mod upsampling;

pub use augmentation::{TrainingExample, UNKNOWN_LABEL};
pub use fit::{FitSettings, fit_network};
pub use inputs::{INPUT_COUNT, NetworkInput};
pub use network::{Layer, Network, NetworkOutput};
pub use pooling::PoolingRadii;
pub use unmixing::{APPEARANCE_LENGTH, ScoredWindow, compute_appearance_features, unmix_scores};
pub use upsampling::{LabelGrid, upsample_labels};
