//! Errors from opening a file or classifying a photo.

/// The crate's error type. A message about a file is written to follow its name: "scenes.veduta is damaged (…)".
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The file is of another type, or is truncated.
    #[error("is not a veduta file, or is incomplete: check the path, or copy the file again")]
    Unrecognised,
    /// The file is intact, but uses a format, field or variant from a later version.
    #[error("is from a newer veduta ({0}): upgrade veduta")]
    Newer(String),
    /// The file is intact, but holds another kind of content.
    #[error("holds a {actual}; give a {expected} instead")]
    WrongKind {
        /// Such as "contour model".
        actual: String,
        /// Such as "scene model".
        expected: String,
    },
    /// The checksum does not match, or the parameters are inconsistent.
    #[error("is damaged ({0}): copy or make it again")]
    Damaged(String),
    /// An argument is invalid.
    #[error(transparent)]
    Invalid(#[from] veduta_kernels::Error),
    /// The caller's network failed, with this error.
    #[error(transparent)]
    Network(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Converts [`Self::Invalid`] to [`Self::Damaged`], for an error raised while loading a file.
    pub fn into_file_error(self) -> Self {
        match self {
            Self::Invalid(cause) => Self::Damaged(cause.to_string()),
            other => other,
        }
    }

    pub(crate) fn invalid(cause: impl Into<String>) -> Self {
        veduta_kernels::Error::InvalidInput(cause.into()).into()
    }
}

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;
