//! Gram matrices in int8 arithmetic.
//!
//! Each block of a row is quantised to 91 levels, scaled by its maximum magnitude, which adds about
//! 0.1% to the variance of a normally distributed row. The result is the exact Gram matrix of the
//! quantised rows, so it is positive semi-definite.

use fearless_simd::dispatch;
use rayon::prelude::*;

use super::{CacheLine, DEPTH_STEP, Int8Matrix, QuantisedRows, quantise_activations};
use crate::math::find_min_max;
use crate::matmul::split_range;
use crate::{LANES, isa, pad_length};

/// The maximum quantised magnitude, and the zero point.
/// Eight products of `MAX_LEVEL` and `2 * MAX_LEVEL` must fit in 16 bits.
const MAX_LEVEL: u8 = 45;
const BLOCK_ROWS: usize = 96;
const BLOCK_COLUMNS: usize = 4 * LANES;
const BLOCK_DEPTH: usize = 4000;

/// Like [`add_lower_gram`](crate::matmul::add_lower_gram), but first quantises each row of
/// `row_length` values.
pub fn add_lower_quantised_gram(rows: &[f32], row_length: usize, square: &mut [f32]) {
    for columns in split_range(0..row_length, BLOCK_DEPTH) {
        let rows: Vec<_> = rows
            .chunks(row_length)
            .map(|row| &row[columns.clone()])
            .collect();
        add_column_block(&rows, square);
    }
}

fn add_column_block(rows: &[&[f32]], square: &mut [f32]) {
    let Some(first_row) = rows.first() else {
        return;
    };
    let (row_count, stride) = (rows.len(), first_row.len().next_multiple_of(DEPTH_STEP));
    let mut bytes = vec![MAX_LEVEL; pad_length(row_count) * stride];
    let quantise_row = |(bytes, row): (&mut [u8], &&[f32])| {
        let (min, max) = dispatch!(isa::get_level(), simd => find_min_max(simd, row));
        let scale = max.max(-min).max(1e-18) / f32::from(MAX_LEVEL);
        dispatch!(isa::get_level(), simd => {
            quantise_activations(simd, row, 1.0 / scale, MAX_LEVEL, bytes)
        });
        scale
    };
    let row_pairs = bytes.par_chunks_mut(stride).zip(rows);
    let mut scales: Vec<f32> = row_pairs.map(quantise_row).collect();
    scales.resize(pad_length(row_count), 0.0);
    let right = pack_columns(&bytes, stride, scales.clone());

    let add_row_block = |(block, square): (usize, &mut [f32])| {
        let (block_start, height) = (block * BLOCK_ROWS, square.len() / row_count);
        let starts: Vec<_> = (0..height).map(|row| (row * stride) as u32).collect();
        let rows = QuantisedRows {
            bytes: &bytes[block_start * stride..],
            starts: &starts,
            segment_stride: 0,
            zero_point: MAX_LEVEL,
        };
        let mut products = vec![0.0; height * BLOCK_COLUMNS];
        for column_range in split_range(0..pad_length(block_start + height), BLOCK_COLUMNS) {
            right.multiply(rows, column_range.clone(), &mut products);
            let sums = square
                .chunks_exact_mut(row_count)
                .zip(&scales[block_start..]);
            for ((sums, scale), products) in sums.zip(products.chunks_exact(column_range.len())) {
                for (sum, product) in sums[column_range.start..].iter_mut().zip(products) {
                    *sum += scale * product;
                }
            }
        }
    };
    let blocks = square.par_chunks_mut(BLOCK_ROWS * row_count).enumerate();
    blocks.with_max_len(1).for_each(add_row_block);
}

/// Packs the quantised rows in `bytes` as the columns of a right operand.
fn pack_columns(bytes: &[u8], stride: usize, scales: Vec<f32>) -> Int8Matrix {
    let mut lines = vec![CacheLine([[0; 4]; LANES]); scales.len() / LANES * stride / 4];
    let panels = lines.par_chunks_mut(stride / 4);
    panels
        .zip(bytes.par_chunks(LANES * stride))
        .for_each(|(lines, rows)| {
            for (column, row) in rows.chunks_exact(stride).enumerate() {
                for (line, quad) in lines.iter_mut().zip(row.as_chunks::<4>().0) {
                    line.0[column] = quad.map(|byte| byte.wrapping_sub(MAX_LEVEL) as i8);
                }
            }
        });
    let sum_row = |row: &[u8]| {
        let total: i32 = row.iter().map(|&byte| i32::from(byte)).sum();
        total - i32::from(MAX_LEVEL) * stride as i32
    };
    Int8Matrix {
        lines,
        column_sums: bytes.par_chunks(stride).map(sum_row).collect(),
        scales,
        segment_count: 1,
        steps_per_segment: stride / DEPTH_STEP,
    }
}
