//! Bindings for the BSDS boundary benchmark.

use numpy::prelude::*;
use numpy::{PyArray2, PyReadonlyArray2, PyReadonlyArray3};
use pyo3::prelude::*;

use crate::convert::{OrRaise, as_c_slice, into_array};
use crate::pool;

/// Returns the pixel counts (recalled, annotated, correct, predicted) for each of `levels`.
#[pyfunction]
pub fn count_boundary_matches<'py>(
    py: Python<'py>,
    map: PyReadonlyArray2<'py, u8>,
    truth: PyReadonlyArray3<'py, u8>,
    levels: Vec<u8>,
) -> PyResult<Bound<'py, PyArray2<i64>>> {
    let (width, map, truth) = (map.shape()[1], as_c_slice(&map)?, as_c_slice(&truth)?);
    let counts = pool::run_monitored(py, None, |monitor| {
        veduta_bsds::count_matches(map, width, truth, &levels, monitor)
    })?
    .or_raise()?;
    let rows = counts
        .iter()
        .flat_map(|row| [row.recalled, row.annotated, row.correct, row.predicted]);
    into_array(
        py,
        rows.map(|count| count as i64).collect(),
        (levels.len(), 4),
    )
}
