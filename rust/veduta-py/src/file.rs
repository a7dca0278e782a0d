//! Model files.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use serde_json::Value;
use veduta::Error;
use veduta::file::Document;

use crate::convert::OrRaise;
use crate::document_conversion;

/// A JSON tree in the model schema, and its tensors.
#[pyclass(frozen, name = "Document", module = "veduta._native")]
pub struct PyDocument(pub Document);

#[pymethods]
impl PyDocument {
    /// Copies `content`. With `identify`, it is a new model and is assigned an identity.
    #[new]
    #[pyo3(signature = (content, identify = false))]
    fn new(content: &Bound<'_, PyAny>, identify: bool) -> PyResult<Self> {
        let mut document = document_conversion::to_document(content)?;
        if identify {
            document.assign_identity();
        }
        Ok(Self(document))
    }

    /// Opens a file that holds one of `kinds`. A `ValueError`'s message follows the file's name.
    #[staticmethod]
    fn open(py: Python<'_>, path: PathBuf, kinds: Vec<String>) -> PyResult<Self> {
        let expected = kinds.first().cloned().unwrap_or_default();
        match py.detach(|| Document::open(path)) {
            Ok(document) if kinds.iter().any(|kind| kind == document.kind()) => Ok(Self(document)),
            Ok(document) => Err(Error::WrongKind {
                actual: document.kind().into(),
                expected,
            })
            .or_raise(),
            Err(Error::Unrecognised) => Err(PyValueError::new_err(format!(
                "is not a veduta {expected}, or is incomplete: check the path, or copy the file again"
            ))),
            Err(error) => Err(error).or_raise(),
        }
    }

    /// Returns a copy of the subtree at `pointer`, or `None`. Without `arrays`, tensors are `None`.
    #[pyo3(signature = (pointer = "", arrays = true))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        pointer: &str,
        arrays: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let subtree = self.0.content.pointer(pointer).unwrap_or(&Value::Null);
        document_conversion::to_python(py, subtree, arrays.then_some(&self.0.tensors))
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(
            py,
            &py.detach(|| self.0.to_bytes()).or_raise()?,
        ))
    }

    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyType>, (Bound<'py, PyAny>,))> {
        Ok((py.get_type::<Self>(), (self.get(py, "", true)?,)))
    }
}
