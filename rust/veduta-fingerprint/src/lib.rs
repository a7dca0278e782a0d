//! Compact descriptors of photos, and searches over them.
//!
//! - A fingerprint is a perceptual hash, for [`find_near_duplicates`].
//! - A thumbnail is a larger one, for [`find_same_views`]: bursts, crops and mirrored copies.
//! - An edge signature shows which photos share a watermark.

mod bursts;
mod duplicates;
mod edge_signature;
mod fingerprint;

pub use bursts::{Thumbnail, compute_thumbnail, find_same_views};
pub use duplicates::find_near_duplicates;
pub use edge_signature::compute_edge_signature;
pub use fingerprint::{FINGERPRINT_SIDE, Fingerprint, compute_fingerprint};
