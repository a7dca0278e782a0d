//! The int8 product with Arm's dot-product instructions.
//!
//! Activations have seven bits, so the signed `sdot` of Armv8.2 suffices; the mixed-sign `usdot`
//! would need Armv8.6.

use std::arch::aarch64::{int8x16_t, int32x4_t};
use std::arch::{asm, is_aarch64_feature_detected};

use fearless_simd::{Neon, i8x16, i32x4, prelude::*, u8x16};

use super::{DEPTH_STEP, Operands, TILE_ROWS, portable};
use crate::LANES;

pub(super) fn multiply_neon(simd: Neon, operands: &Operands, output: &mut [[f32; LANES]]) {
    if is_aarch64_feature_detected!("dotprod") {
        // SAFETY: the `dotprod` feature was detected above.
        unsafe { multiply_dotprod(simd, operands, output) }
    } else {
        portable::multiply_portable(simd, operands, output);
    }
}

/// Adds to each lane the products of its four weights with one quad of `values`.
#[target_feature(enable = "dotprod")]
#[inline]
fn accumulate_dot_products<const QUAD: usize>(
    sums: &mut int32x4_t,
    weights: int8x16_t,
    values: int8x16_t,
) {
    // SAFETY: the instruction accesses only these registers. Its intrinsic, `vdotq_laneq_s32`, is
    // not stable.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {weights:v}.16b, {values:v}.4b[{quad}]",
            sums = inout(vreg) *sums,
            weights = in(vreg) weights,
            values = in(vreg) values,
            quad = const QUAD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
}

#[target_feature(enable = "dotprod")]
#[inline]
fn accumulate_line<const QUAD: usize>(
    simd: Neon,
    sums: &mut [[int32x4_t; 4]; TILE_ROWS],
    lines: &[super::CacheLine; 4],
    values: &[int8x16_t; TILE_ROWS],
) {
    for (quarter, weights) in lines[QUAD].0.as_flattened().chunks_exact(16).enumerate() {
        let weights = i8x16::from_slice(simd, weights).into();
        for row in 0..TILE_ROWS {
            accumulate_dot_products::<QUAD>(&mut sums[row][quarter], weights, values[row]);
        }
    }
}

/// A tile's 24 sums, its six rows of activations and one vector of weights fit the 32 registers.
#[target_feature(enable = "dotprod")]
fn multiply_dotprod(simd: Neon, operands: &Operands, output: &mut [[f32; LANES]]) {
    let segment_length = operands.matrix.steps_per_segment * DEPTH_STEP;
    for panel in operands.panels.clone() {
        for first_row in (0..operands.rows.starts.len()).step_by(TILE_ROWS) {
            let row_offsets = operands.get_row_offsets(first_row);
            let mut sums = [[i32x4::splat(simd, 0).into(); 4]; TILE_ROWS];
            let panel_lines = operands.get_panel_lines(panel, 1).as_chunks::<4>().0;
            let segments = panel_lines.chunks_exact(operands.matrix.steps_per_segment);
            for (segment, steps) in segments.enumerate() {
                let rows = row_offsets.map(|start| {
                    let bytes =
                        &operands.rows.bytes[start + segment * operands.rows.segment_stride..];
                    &bytes[..segment_length].as_chunks::<DEPTH_STEP>().0[..steps.len()]
                });
                for (step, lines) in steps.iter().enumerate() {
                    let values = rows.map(|row| {
                        let bytes = u8x16::from_slice(simd, &row[step]);
                        bytes.bitcast::<i8x16<Neon>>().into()
                    });
                    accumulate_line::<0>(simd, &mut sums, lines, &values);
                    accumulate_line::<1>(simd, &mut sums, lines, &values);
                    accumulate_line::<2>(simd, &mut sums, lines, &values);
                    accumulate_line::<3>(simd, &mut sums, lines, &values);
                }
            }
            for (row, quarters) in sums.into_iter().enumerate() {
                let [a, b, c, d] = quarters.map(|quarter| i32x4::simd_from(simd, quarter));
                let sums =
                    a.combine(b).combine(c.combine(d)) + operands.compute_initial_sums(simd, panel);
                operands.store_sums(sums, first_row + row, panel, output);
            }
        }
    }
}
