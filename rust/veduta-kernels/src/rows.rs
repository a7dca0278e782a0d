//! Products of a few vectors with each row of an unpacked matrix.

use fearless_simd::{dispatch, i16x16, i32x8, prelude::*};
use fearless_simd_macros::simd;

use crate::math::{as_vectors, compute_dot_products, dot};
use crate::matmul::split_range;
use crate::{AlignedVec, isa, pad_length};

/// Returns the dot product of each of `vectors` with each row of `matrix`, with shape (vectors,
/// rows).
///
/// No packing is needed, which suits a few long vectors and a matrix read from a file. Each
/// vector's products are independent of the other vectors.
pub fn compute_row_products(vectors: &[&[f32]], matrix: &[f32]) -> Vec<f32> {
    dispatch!(isa::get_level(), simd => {
        multiply_in_column_blocks(simd, vectors, MatrixData::Float32(matrix))
    })
}

/// [`compute_row_products`] for an int8 matrix. `scales` has one factor for each block of
/// [`QUANTISATION_BLOCK_SIZE`] values in each row of `quantised`.
pub fn compute_quantised_row_products(
    vectors: &[&[f32]],
    quantised: &[i8],
    scales: &[f32],
) -> Vec<f32> {
    let matrix = MatrixData::Int8(quantised, scales);
    dispatch!(isa::get_level(), simd => multiply_in_column_blocks(simd, vectors, matrix))
}

/// The number of consecutive int8 values that have a common scale.
pub const QUANTISATION_BLOCK_SIZE: usize = 256;

/// Multiplies each block of `quantised` by its entry in `scales`, and writes the result to
/// `output`.
#[inline(always)]
pub fn dequantise_blocks(quantised: &[i8], scales: &[f32], output: &mut [f32]) {
    for ((output, quantised), scale) in output
        .chunks_mut(QUANTISATION_BLOCK_SIZE)
        .zip(quantised.chunks(QUANTISATION_BLOCK_SIZE))
        .zip(scales)
    {
        for (value, &level) in output.iter_mut().zip(quantised) {
            *value = f32::from(level) * scale;
        }
    }
}

#[derive(Clone, Copy)]
enum MatrixData<'a> {
    Float32(&'a [f32]),
    Int8(&'a [i8], &'a [f32]),
}

#[simd]
fn multiply_in_column_blocks<S: Simd>(simd: S, vectors: &[&[f32]], matrix: MatrixData) -> Vec<f32> {
    // A column block of eight vectors stays in cache while the matrix is streamed. An int8 matrix
    // streams fast enough that the block must fit in the L1 cache.
    let (element_count, block_length, mut dequantised) = match matrix {
        MatrixData::Float32(values) => (values.len(), 4096, AlignedVec::default()),
        MatrixData::Int8(quantised, _) => (
            quantised.len(),
            3 * QUANTISATION_BLOCK_SIZE,
            AlignedVec::zeros(3 * QUANTISATION_BLOCK_SIZE),
        ),
    };
    let row_length = vectors.first().map_or(0, |vector| vector.len());
    let row_count = element_count.checked_div(row_length).unwrap_or(0);
    let mut products = vec![0.0; vectors.len() * row_count];
    for columns in split_range(0..row_length, block_length) {
        for row in 0..row_count {
            let values = match matrix {
                MatrixData::Float32(values) => &values[row * row_length..][columns.clone()],
                MatrixData::Int8(quantised, scales) => {
                    let scales = &scales[row * row_length.div_ceil(QUANTISATION_BLOCK_SIZE)
                        + columns.start / QUANTISATION_BLOCK_SIZE..];
                    dequantise_blocks(
                        &quantised[row * row_length..][columns.clone()],
                        scales,
                        &mut dequantised,
                    );
                    &dequantised[..columns.len()]
                }
            };
            let (groups, remainder) = vectors.as_chunks::<4>();
            let mut sums = products[row..].iter_mut().step_by(row_count);
            for group in groups {
                compute_dot_products(simd, group.map(|vector| &vector[columns.clone()]), values)
                    .into_iter()
                    .zip(&mut sums)
                    .for_each(|(product, sum)| *sum += product);
            }
            for (vector, sum) in remainder.iter().zip(sums) {
                *sum += dot(simd, &vector[columns.clone()], values);
            }
        }
    }
    products
}

/// Returns the cosine similarity of `query` with each row of `matrix`, or 0 for an all-zero row.
///
/// The integer sums are exact for rows of up to 2¹⁷ values.
pub fn compute_cosines(matrix: &[i8], query: &[i8]) -> Vec<f32> {
    dispatch!(isa::get_level(), simd => compute_row_cosines(simd, matrix, query))
}

#[simd]
fn compute_row_cosines<S: Simd>(simd: S, matrix: &[i8], query: &[i8]) -> Vec<f32> {
    let (row_length, zero) = (query.len(), i32x8::splat(simd, 0));
    // Rows are loaded in full SIMD vectors, and `mask` zeroes the lanes that belong to the next
    // row.
    let mut widened_query = vec![0; pad_length(row_length)];
    let mut mask = vec![0; pad_length(row_length)];
    for (index, &value) in query.iter().enumerate() {
        (widened_query[index], mask[index]) = (i16::from(value), -1i16);
    }
    let query_squared_norm: i32 = widened_query
        .iter()
        .map(|&value| i32::from(value).pow(2))
        .sum();
    let mut cosines = vec![0.0; matrix.len().checked_div(row_length).unwrap_or(0)];
    let mut padded_row = vec![0; pad_length(row_length)];
    for (row_index, cosine) in cosines.iter_mut().enumerate() {
        let tail = &matrix[row_index * row_length..];
        let row = tail.get(..pad_length(row_length)).unwrap_or_else(|| {
            padded_row[..row_length].copy_from_slice(&tail[..row_length]);
            &padded_row
        });
        let (mut products, mut squares) = (zero, zero);
        for ((quantised, query_values), mask) in as_vectors(row)
            .iter()
            .zip(as_vectors(&widened_query))
            .zip(as_vectors(&mask))
        {
            let values = i16x16::from_fn(simd, |lane| quantised[lane].into());
            products += values.pairwise_dot_product(i16x16::from_slice(simd, query_values));
            squares += values.pairwise_dot_product(values & i16x16::from_slice(simd, mask));
        }
        let norm_product = (squares.reduce_sum() as f32 * query_squared_norm as f32).sqrt();
        *cosine = products.reduce_sum() as f32 / norm_product.max(1.0);
    }
    cosines
}
