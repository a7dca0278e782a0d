//! Zero-padding of rows to the SIMD width. Padding is internal to kernels: it appears in no file or
//! result.

use std::borrow::Cow;

/// The number of f32 lanes in an AVX-512 vector. Packed matrices and padded rows are multiples of
/// this width.
pub const LANES: usize = 16;

/// Rounds `length` up to a multiple of [`LANES`].
pub const fn pad_length(length: usize) -> usize {
    length.next_multiple_of(LANES)
}

/// Prepends zeros to each row of `row_length` values, extending it to `pad_length(row_length)`.
pub fn pad_rows(rows: &[f32], row_length: usize) -> Cow<'_, [f32]> {
    if row_length.is_multiple_of(LANES) {
        return rows.into();
    }
    let zeros = &[0.0; LANES][..pad_length(row_length) - row_length];
    let slices: Vec<_> = rows
        .chunks(row_length)
        .flat_map(|row| [zeros, row])
        .collect();
    slices.concat().into()
}

/// Removes the zeros that [`pad_rows`] added.
pub fn unpad_rows<T: Copy>(rows: Vec<T>, row_length: usize) -> Vec<T> {
    if row_length.is_multiple_of(LANES) {
        return rows;
    }
    let (padded_length, padding) = (pad_length(row_length), pad_length(row_length) - row_length);
    let slices: Vec<_> = rows
        .chunks(padded_length)
        .map(|row| &row[padding..])
        .collect();
    slices.concat()
}
