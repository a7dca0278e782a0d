//! The int8 product for older Arm and x86 CPUs, in portable 16-bit arithmetic.

use fearless_simd::{i8x16, i16x8, i32x4, prelude::*, u32x4};
use fearless_simd_macros::simd;

use super::{DEPTH_STEP, Operands, TILE_ROWS};
use crate::LANES;

#[simd]
pub(super) fn multiply_portable<S: Simd>(
    simd: S,
    operands: &Operands,
    output: &mut [[f32; LANES]],
) {
    let segment_length = operands.matrix.steps_per_segment * DEPTH_STEP;
    for panel in operands.panels.clone() {
        for first_row in (0..operands.rows.starts.len()).step_by(TILE_ROWS) {
            let row_offsets = operands.get_row_offsets(first_row);
            let mut sums = [[i32x4::splat(simd, 0); 4]; TILE_ROWS];
            let mut steps = operands.get_panel_lines(panel, 1).as_chunks::<4>().0.iter();
            for segment in 0..operands.matrix.segment_count {
                for (offset, lines) in (0..segment_length).step_by(DEPTH_STEP).zip(&mut steps) {
                    for row in 0..TILE_ROWS {
                        let start =
                            row_offsets[row] + segment * operands.rows.segment_stride + offset;
                        let quads = operands.rows.bytes[start..start + DEPTH_STEP]
                            .as_chunks::<4>()
                            .0;
                        // Each lane accumulates four products per step, which the column scale
                        // keeps from overflowing.
                        let mut partial_sums = [[i16x8::splat(simd, 0); 2]; 4];
                        for (quad, line) in quads.iter().zip(lines) {
                            let values: i8x16<S> =
                                u32x4::splat(simd, u32::from_ne_bytes(*quad)).bitcast();
                            for (quarter, weights) in
                                line.0.as_flattened().as_chunks::<16>().0.iter().enumerate()
                            {
                                let (low, high) =
                                    values.widening_mul(i8x16::from_slice(simd, weights));
                                partial_sums[quarter] = [
                                    partial_sums[quarter][0] + low,
                                    partial_sums[quarter][1] + high,
                                ];
                            }
                        }
                        for (quarter, [low, high]) in partial_sums.into_iter().enumerate() {
                            let (low, high) =
                                (low.pairwise_widening_add(), high.pairwise_widening_add());
                            sums[row][quarter] += low.unzip_low(high) + low.unzip_high(high);
                        }
                    }
                }
            }
            for (row, [a, b, c, d]) in sums.into_iter().enumerate() {
                let sums =
                    a.combine(b).combine(c.combine(d)) + operands.compute_initial_sums(simd, panel);
                operands.store_sums(sums, first_row + row, panel, output);
            }
        }
    }
}
