//! The error type of the numerical crates.

/// An error from a numerical routine.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An invalid argument. The message names the cause.
    #[error("{0}")]
    InvalidInput(String),
    /// The caller cancelled the computation through its [`Monitor`](crate::Monitor).
    #[error("the computation was cancelled")]
    Cancelled,
}

/// A result whose error type is [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::InvalidInput`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let is_valid: bool = $condition;
        if !is_valid {
            return Err($crate::Error::InvalidInput(format!($($message)+)).into());
        }
    };
}
