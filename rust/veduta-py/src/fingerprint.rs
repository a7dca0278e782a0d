//! Bindings of `veduta-fingerprint` and `veduta-jpeg`.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyArray3, PyReadonlyArray2, PyReadonlyArray3};
use pyo3::prelude::*;
use veduta_fingerprint::{Fingerprint, Thumbnail};

use crate::convert::{OrRaise, as_c_slice, as_rows, into_array, to_signed_indices};
use crate::pool;

/// Applies `describe` to the pixels, width and channel count of `photo`, (H, W, channels).
fn compute_descriptor<'py, Descriptor: AsRef<[u8]> + Send>(
    photo: PyReadonlyArray3<'py, u8>,
    describe: fn(&[u8], usize, usize) -> veduta_kernels::Result<Descriptor>,
) -> PyResult<Bound<'py, PyArray1<u8>>> {
    let (py, pixels) = (photo.py(), as_c_slice(&photo)?);
    let (width, channels) = (photo.shape()[1], photo.shape()[2]);
    let descriptor = py.detach(|| describe(pixels, width, channels)).or_raise()?;
    Ok(PyArray1::from_slice(py, descriptor.as_ref()))
}

#[pyfunction]
pub fn compute_fingerprint(photo: PyReadonlyArray3<'_, u8>) -> PyResult<Bound<'_, PyArray1<u8>>> {
    compute_descriptor(photo, veduta_fingerprint::compute_fingerprint)
}

#[pyfunction]
pub fn compute_thumbnail(photo: PyReadonlyArray3<'_, u8>) -> PyResult<Bound<'_, PyArray1<u8>>> {
    compute_descriptor(photo, veduta_fingerprint::compute_thumbnail)
}

#[pyfunction]
pub fn compute_edge_signature(
    photo: PyReadonlyArray3<'_, u8>,
) -> PyResult<Bound<'_, PyArray1<u8>>> {
    compute_descriptor(photo, veduta_fingerprint::compute_edge_signature)
}

/// Returns, for each row of `fingerprints`, (N, 256), the first row of its near-duplicate group.
#[pyfunction]
pub fn find_near_duplicates(
    fingerprints: PyReadonlyArray2<'_, u8>,
) -> PyResult<Bound<'_, PyArray1<isize>>> {
    let py = fingerprints.py();
    let (fingerprints, _) = as_rows(&fingerprints, size_of::<Fingerprint>())?.as_chunks();
    let group_ids = pool::run_monitored(py, None, |monitor| {
        veduta_fingerprint::find_near_duplicates(fingerprints, monitor)
    })?
    .or_raise()?;
    Ok(to_signed_indices(group_ids).into_pyarray(py))
}

/// Returns pairs of rows of `thumbnails`, (N, 1024), that show one view.
#[pyfunction]
pub fn find_same_views(
    thumbnails: PyReadonlyArray2<'_, u8>,
) -> PyResult<Bound<'_, PyArray2<isize>>> {
    let py = thumbnails.py();
    let (thumbnails, _) = as_rows(&thumbnails, size_of::<Thumbnail>())?.as_chunks();
    let pairs = pool::run_monitored(py, None, |monitor| {
        veduta_fingerprint::find_same_views(thumbnails, monitor)
    })?
    .or_raise()?;
    into_array(py, to_signed_indices(pairs.concat()), [pairs.len(), 2])
}

/// Returns a JPEG `file` at 1/8 scale, or `None` if it needs a general decoder.
#[pyfunction]
pub fn decode_jpeg_block_means<'py>(
    py: Python<'py>,
    file: &[u8],
    grey: bool,
) -> PyResult<Option<Bound<'py, PyArray3<u8>>>> {
    py.detach(|| veduta_jpeg::decode_block_means(file, grey))
        .map(|image| into_array(py, image.pixels, image.shape))
        .transpose()
}

/// The fields of `veduta_jpeg::Layout`. An empty `suspected_padding` is `None`.
#[pyclass(frozen, get_all, module = "veduta._native")]
pub struct JpegLayout {
    size: (usize, usize),
    channel_count: usize,
    bits_per_sample: u8,
    is_lossless: bool,
    is_arithmetic: bool,
    has_metadata: bool,
    has_every_scan: bool,
    end: usize,
    suspected_padding: Option<(usize, usize)>,
}

/// Returns the layout of a JPEG `file`, or `None` if it has no frame header.
#[pyfunction]
pub fn parse_jpeg_layout(file: &[u8]) -> Option<JpegLayout> {
    // This takes about as long as copying the file. Reacquiring the GIL can take longer.
    let layout = veduta_jpeg::parse_layout(file)?;
    let padding = layout.suspected_padding;
    Some(JpegLayout {
        size: layout.size.into(),
        channel_count: layout.channel_count,
        bits_per_sample: layout.bits_per_sample,
        is_lossless: layout.is_lossless,
        is_arithmetic: layout.is_arithmetic,
        has_metadata: layout.has_metadata,
        has_every_scan: layout.has_every_scan,
        end: layout.end,
        suspected_padding: (!padding.is_empty()).then_some((padding.start, padding.end)),
    })
}
