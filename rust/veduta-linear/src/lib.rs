//! Linear models: ridge regression with exact cross-validation, and the exemplar SVM.
//!
//! - A [`VectorStore`] holds the training vectors of a scene model. [`fit_ridge`] returns the
//!   weights of its linear head, with held-out scores for every vector.
//! - [`fit_exemplar`] fits one patch detector to a few positives and many negatives.
//!
//! Both run on the current rayon pool, and their results are independent of its thread count.

mod cholesky;
mod exemplar;
mod ridge;
mod similarity;
mod smo;
mod store;

pub use exemplar::{ExemplarModel, ExemplarSettings, fit_exemplar};
pub use ridge::{RidgeFit, RidgeProblem, fit_ridge};
pub use similarity::compute_held_out_similarities;
pub use store::{FeatureBlock, Standardisation, VectorStore};

/// An error from the vector store or the ridge solver.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input was invalid, or the computation was cancelled.
    #[error(transparent)]
    Compute(#[from] veduta_kernels::Error),
    /// Reading or writing the store's temporary file failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A result whose error type is [`Error`].
pub type Result<T> = std::result::Result<T, Error>;
