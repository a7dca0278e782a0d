//! Sliding-window scoring of thousands of linear detectors, fused with pooling.

mod descriptors;
mod detectors;
mod joint;
mod pooling;
mod suppression;

pub use descriptors::Descriptors;
pub use detectors::{Detectors, Matches, prepend_band_totals};
pub use joint::{JointSettings, train_detectors_jointly};
pub use suppression::suppress_non_maxima;
