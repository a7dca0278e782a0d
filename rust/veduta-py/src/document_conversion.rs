//! Conversions between Python dictionaries, lists and arrays and a [`Document`].

use std::collections::HashMap;

use numpy::prelude::*;
use numpy::{PyArray1, PyUntypedArray};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use veduta::file::{Document, Tensor, Tensors};

use crate::convert::OrRaise;

/// Far deeper than the schema goes, and far shallower than the stack.
const MAX_DEPTH: usize = 64;

/// Copies a Python tree. Each array is stored once, and named by its first path.
pub fn to_document(tree: &Bound<'_, PyAny>) -> PyResult<Document> {
    let mut reader = Reader::default();
    let content = reader.read_value(tree, &mut vec![])?;
    Ok(Document {
        content,
        tensors: reader.tensors,
    })
}

/// Deserialises a Python tree without arrays as a type of the schema.
pub fn parse_fields<T: DeserializeOwned>(tree: &Bound<'_, PyAny>) -> PyResult<T> {
    T::deserialize(to_document(tree)?.content)
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

#[derive(Default)]
struct Reader {
    tensors: Tensors,
    /// The name of each array so far, by its address.
    names: HashMap<usize, String>,
}

impl Reader {
    fn read_value(&mut self, value: &Bound<'_, PyAny>, path: &mut Vec<String>) -> PyResult<Value> {
        let mut read_child = |key: String, child: Bound<'_, PyAny>| {
            path.push(key);
            if path.len() > MAX_DEPTH {
                return Err(PyValueError::new_err("the content is nested too deeply"));
            }
            let value = self.read_value(&child, path);
            path.pop();
            value
        };
        if let Ok(fields) = value.cast::<PyDict>() {
            let read_field = |(key, child): (Bound<'_, PyAny>, _)| {
                Ok((key.extract()?, read_child(key.extract()?, child)?))
            };
            return fields
                .iter()
                .map(read_field)
                .collect::<PyResult<Map<_, _>>>()
                .map(Value::from);
        }
        if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            return value
                .try_iter()?
                .enumerate()
                .map(|(index, child)| read_child(index.to_string(), child?))
                .collect();
        }
        let Ok(array) = value.cast::<PyUntypedArray>() else {
            return convert_scalar(value);
        };
        let name = self
            .names
            .entry(array.as_ptr() as usize)
            .or_insert_with(|| path.join("."));
        if !self.tensors.0.contains_key(name) {
            self.tensors.0.insert(name.clone(), to_tensor(array)?);
        }
        Ok(json!({"$tensor": name}))
    }
}

fn convert_scalar(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(if value.is_none() {
        Value::Null
    } else if let Ok(flag) = value.cast::<PyBool>() {
        flag.is_true().into()
    } else if value.is_instance_of::<PyInt>() {
        value
            .extract::<i64>()
            .map(Value::from)
            .or_else(|_| value.extract::<u64>().map(Value::from))?
    } else if let Ok(number) = value.cast::<PyFloat>() {
        number.value().into()
    } else if let Ok(text) = value.cast::<PyString>() {
        match text.to_str() {
            Ok(text) => text.into(),
            Err(_) => {
                json!({"$bytes": text.call_method1("encode", ("utf-8", "surrogateescape"))?.extract::<Vec<u8>>()?})
            }
        }
    } else if value.hasattr("dtype")? {
        convert_scalar(&value.call_method0("item")?)?
    } else {
        return Err(PyTypeError::new_err(format!(
            "a model cannot hold a {}",
            value.get_type().name()?
        )));
    })
}

fn to_tensor(array: &Bound<'_, PyUntypedArray>) -> PyResult<Tensor> {
    let numpy_type: String = array.dtype().getattr("str")?.extract()?;
    let dtype = Tensor::parse_dtype(&numpy_type).ok_or_else(|| {
        PyTypeError::new_err(format!("a model holds no arrays of {}", array.dtype()))
    })?;
    // `ravel` gives C order, whatever the array's own.
    let bytes = array
        .call_method0("ravel")?
        .call_method1("view", ("u1",))?
        .cast_into::<PyArray1<u8>>()?;
    Ok(Tensor::from_bytes(
        dtype,
        array.shape().to_vec(),
        bytes.readonly().as_slice()?,
    ))
}

/// Copies `tensor` into a NumPy array.
pub fn to_numpy<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let numpy_type = tensor
        .numpy_type()
        .ok_or_else(|| PyValueError::new_err("an array has an unknown type"))?;
    PyArray1::from_slice(py, tensor.bytes())
        .call_method1("view", (numpy_type,))?
        .call_method1("reshape", (tensor.shape(),))
}

/// Copies `value` to Python, with tuples for lists. Without `tensors`, each tensor becomes `None`.
pub fn to_python<'py>(
    py: Python<'py>,
    value: &Value,
    tensors: Option<&Tensors>,
) -> PyResult<Bound<'py, PyAny>> {
    if let Some(name) = value["$tensor"].as_str() {
        let array = tensors.map(|tensors| to_numpy(py, tensors.get(name).or_raise()?));
        return array.transpose()?.into_bound_py_any(py);
    }
    if let Ok(bytes) = serde_json::from_value::<Vec<u8>>(value["$bytes"].clone()) {
        return PyBytes::new(py, &bytes).call_method1("decode", ("utf-8", "surrogateescape"));
    }
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Number(number) => match number.as_i128() {
            Some(integer) => integer.into_bound_py_any(py),
            None => number.as_f64().into_bound_py_any(py),
        },
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(items) => {
            let items = items.iter().map(|item| to_python(py, item, tensors));
            Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Value::Object(fields) => {
            let dictionary = PyDict::new(py);
            for (key, field) in fields {
                dictionary.set_item(key, to_python(py, field, tensors)?)?;
            }
            Ok(dictionary.into_any())
        }
    }
}
