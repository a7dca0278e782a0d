//! Products of 7-bit activations and 8-bit weights, two to four times as fast as f32.
//!
//! Without VNNI, x86 multiplies bytes into 16-bit sums, and widening those costs as much as the
//! multiplication. Each column is therefore scaled so that the eight products accumulated in a
//! 16-bit lane over one [`DEPTH_STEP`] cannot overflow it, and the AVX2 kernel widens only once per
//! step. For normally distributed weights, that limit is about as tight as ±127 itself. The integer
//! sums are exact, so all instruction sets give bit-identical results.

use std::ops::Range;

use fearless_simd::{dispatch, f32x16, i32x16, prelude::*};
use fearless_simd_macros::simd;

use crate::math::{ROUNDING_BIAS, as_vectors, as_vectors_mut, load_vector};
use crate::matmul::Matrix;
use crate::{LANES, isa, pad_length};

#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod arm;
mod gram;
mod portable;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86;

pub use gram::add_lower_quantised_gram;

/// Segments of a row are read in multiples of this many bytes.
pub const DEPTH_STEP: usize = 16;
/// The maximum quantised activation.
pub const MAX_ACTIVATION: u8 = 127;
/// The zero point for activations that can be negative.
pub const SIGNED_ZERO_POINT: u8 = 64;

const TILE_ROWS: usize = 6;
/// The maximum sum of same-sign weights in a 16-bit lane, less a margin for rounding.
const MAX_LANE_WEIGHT_SUM: f32 = (i16::MAX / MAX_ACTIVATION as i16 - 4) as f32;

/// One quad (four consecutive weights) for each of sixteen columns.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine([[i8; 4]; LANES]);

/// The left operand of a product. Each row consists of equally spaced segments, so a sliding window
/// needs no copy: its segments are its rows of cells.
#[derive(Clone, Copy)]
pub struct QuantisedRows<'a> {
    /// Activations in `0..=MAX_ACTIVATION`, followed by [`DEPTH_STEP`] bytes of padding.
    pub bytes: &'a [u8],
    /// The offset in `bytes` of each row's first segment.
    pub starts: &'a [u32],
    /// The distance between the starts of a row's segments.
    pub segment_stride: usize,
    /// The zero point: the activation that represents 0.
    pub zero_point: u8,
}

/// Quantised weights: the right operand of a product.
#[derive(Clone)]
pub struct Int8Matrix {
    /// Indexed by panel of sixteen columns, then by group of four rows.
    lines: Vec<CacheLine>,
    scales: Vec<f32>,
    column_sums: Vec<i32>,
    segment_count: usize,
    steps_per_segment: usize,
}

impl Int8Matrix {
    /// Quantises `weights`, whose rows form `segment_count` segments of equal length.
    pub fn new(weights: Matrix, segment_count: usize) -> Self {
        assert!(segment_count > 0 && weights.row_count().is_multiple_of(segment_count));
        let segment_length = weights.row_count() / segment_count;
        let stride = segment_length.next_multiple_of(DEPTH_STEP);
        let quad_count = segment_count * stride / 4;
        let column_count = pad_length(weights.column_count());
        let mut matrix = Self {
            lines: vec![CacheLine([[0; 4]; LANES]); quad_count * column_count / LANES],
            scales: vec![0.0; column_count],
            column_sums: vec![0; column_count],
            segment_count,
            steps_per_segment: stride / DEPTH_STEP,
        };
        let mut values = vec![0.0; segment_count * stride];
        for column in 0..weights.column_count() {
            for segment in 0..segment_count {
                for index in 0..segment_length {
                    values[segment * stride + index] =
                        weights.get(segment * segment_length + index, column);
                }
            }
            let scale = compute_column_scale(&values);
            let lines = &mut matrix.lines[column / LANES * quad_count..];
            for (line, quad) in lines.iter_mut().zip(values.as_chunks::<4>().0) {
                let quad = quad.map(|value| (value / scale + ROUNDING_BIAS).to_bits() as i8);
                line.0[column % LANES] = quad;
                matrix.column_sums[column] +=
                    quad.iter().map(|&weight| i32::from(weight)).sum::<i32>();
            }
            matrix.scales[column] = scale;
        }
        matrix
    }

    /// The number of columns, padded to a multiple of sixteen.
    pub fn padded_column_count(&self) -> usize {
        self.scales.len()
    }

    /// Writes `(rows − zero point) · self[:, columns]` to `output`, row-major.
    ///
    /// Panics unless both ends of `columns` are multiples of sixteen and every row lies within
    /// `rows.bytes`.
    pub fn multiply(&self, rows: QuantisedRows, columns: Range<usize>, output: &mut [f32]) {
        assert!(columns.start.is_multiple_of(LANES) && columns.end.is_multiple_of(LANES));
        let row_extent = (self.segment_count - 1)
            .saturating_mul(rows.segment_stride)
            .saturating_add(self.steps_per_segment * DEPTH_STEP);
        let required_length = rows
            .starts
            .iter()
            .max()
            .map_or(0, |&start| row_extent.saturating_add(start as usize));
        assert!(
            required_length <= rows.bytes.len(),
            "a row extends past the end of rows.bytes"
        );
        let operands = Operands {
            matrix: self,
            rows,
            panels: columns.start / LANES..columns.end / LANES,
        };
        let output = as_vectors_mut(output);
        match isa::get_level() {
            #[cfg(target_arch = "x86_64")]
            isa::Level::Avx512(simd) => x86::multiply_vnni(simd, &operands, output),
            #[cfg(target_arch = "x86_64")]
            isa::Level::Avx2(simd) => x86::multiply_avx2(simd, &operands, output),
            #[cfg(target_arch = "aarch64")]
            isa::Level::Neon(simd) => arm::multiply_neon(simd, &operands, output),
            level => dispatch!(level, simd => portable::multiply_portable(simd, &operands, output)),
        }
    }
}

/// Returns the smallest scale at which `column` fits in int8 and cannot overflow a 16-bit lane.
fn compute_column_scale(column: &[f32]) -> f32 {
    let mut scale = f32::MIN_POSITIVE;
    for step in column.as_chunks::<DEPTH_STEP>().0 {
        let (mut positive, mut negative) = ([0.0f32; 2], [0.0f32; 2]);
        for (index, &value) in step.iter().enumerate() {
            positive[index / 2 % 2] += value.max(0.0);
            negative[index / 2 % 2] -= value.min(0.0);
            scale = scale.max(value.abs() / 127.0);
        }
        for total in positive.into_iter().chain(negative) {
            scale = scale.max(total / MAX_LANE_WEIGHT_SUM);
        }
    }
    scale
}

/// The bounds-checked arguments of one call to [`Int8Matrix::multiply`].
struct Operands<'a> {
    matrix: &'a Int8Matrix,
    rows: QuantisedRows<'a>,
    panels: Range<usize>,
}

impl Operands<'_> {
    #[inline(always)]
    fn get_panel_lines(&self, first_panel: usize, panel_count: usize) -> &[CacheLine] {
        let quad_count =
            self.matrix.segment_count * self.matrix.steps_per_segment * (DEPTH_STEP / 4);
        &self.matrix.lines[first_panel * quad_count..][..panel_count * quad_count]
    }

    /// Returns the byte offsets of a tile's rows. A partial tile repeats its last row, which
    /// `store_sums` discards.
    #[inline(always)]
    fn get_row_offsets(&self, first_row: usize) -> [usize; TILE_ROWS] {
        let last_row = self.rows.starts.len() - 1;
        std::array::from_fn(|row| self.rows.starts[last_row.min(first_row + row)] as usize)
    }

    /// Returns the initial accumulators of `panel`, which cancel the zero point.
    #[inline(always)]
    fn compute_initial_sums<S: Simd>(&self, simd: S, panel: usize) -> i32x16<S> {
        i32x16::from_slice(simd, &as_vectors(&self.matrix.column_sums)[panel])
            * -i32::from(self.rows.zero_point)
    }

    #[inline(always)]
    fn store_sums<S: Simd>(
        &self,
        sums: i32x16<S>,
        row: usize,
        panel: usize,
        output: &mut [[f32; LANES]],
    ) {
        if row < self.rows.starts.len() {
            let scales = load_vector(sums.token(), &as_vectors(&self.matrix.scales)[panel]);
            let index = row * self.panels.len() + panel - self.panels.start;
            (sums.to_float::<f32x16<S>>() * scales).store_slice(&mut output[index]);
        }
    }
}

/// Writes `round(value · factor) + zero_point`, clamped to `0..=MAX_ACTIVATION`, to `output`.
#[simd]
pub fn quantise_activations<S: Simd>(
    _: S,
    values: &[f32],
    factor: f32,
    zero_point: u8,
    output: &mut [u8],
) {
    for (byte, value) in output.iter_mut().zip(values) {
        // Comparisons in this form compile to vector minimum and maximum, and map NaN to zero.
        let level = value * factor + f32::from(zero_point);
        let level = if level > 0.0 { level } else { 0.0 };
        let level = if level < f32::from(MAX_ACTIVATION) {
            level
        } else {
            f32::from(MAX_ACTIVATION)
        };
        *byte = (level + ROUNDING_BIAS).to_bits() as u8;
    }
}
