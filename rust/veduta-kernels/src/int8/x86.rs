//! The int8 product with AVX-512 VNNI and with AVX2.

use std::arch::x86_64::*;

use fearless_simd::x86::Avx512;
use fearless_simd::{i32x8, i32x16, kernel, prelude::*};

use super::{CacheLine, DEPTH_STEP, Operands, TILE_ROWS};
use crate::LANES;

/// Reads the four activations at byte offset `index` as one word.
///
/// # Safety
/// `index + 4` must not exceed the length of the rows' bytes.
#[inline(always)]
unsafe fn read_quad(operands: &Operands, index: usize) -> i32 {
    // SAFETY: the caller keeps the read in bounds.
    unsafe {
        operands
            .rows
            .bytes
            .as_ptr()
            .add(index)
            .cast::<i32>()
            .read_unaligned()
    }
}

pub(super) fn multiply_vnni(simd: Avx512, operands: &Operands, output: &mut [[f32; LANES]]) {
    for panel in operands.panels.clone().step_by(4) {
        match operands.panels.end - panel {
            1 => multiply_panels_vnni::<1>(simd, operands, panel, output),
            2 => multiply_panels_vnni::<2>(simd, operands, panel, output),
            3 => multiply_panels_vnni::<3>(simd, operands, panel, output),
            _ => multiply_panels_vnni::<4>(simd, operands, panel, output),
        }
    }
}

kernel!(
    fn multiply_panels_vnni<const PANELS: usize>(
        simd: Avx512,
        operands: &Operands,
        first_panel: usize,
        output: &mut [[f32; LANES]],
    ) {
        let lines = operands.get_panel_lines(first_panel, PANELS);
        let panel_length = lines.len() / PANELS;
        let quads_per_segment = operands.matrix.steps_per_segment * DEPTH_STEP / 4;
        let mut initial_sums = [_mm512_setzero_si512(); PANELS];
        for panel in 0..PANELS {
            initial_sums[panel] = operands
                .compute_initial_sums(simd, first_panel + panel)
                .into();
        }
        for first_row in (0..operands.rows.starts.len()).step_by(TILE_ROWS) {
            let row_offsets = operands.get_row_offsets(first_row);
            let mut sums = [initial_sums; TILE_ROWS];
            for segment in 0..operands.matrix.segment_count {
                for index in 0..quads_per_segment {
                    let mut weights = [_mm512_setzero_si512(); PANELS];
                    for panel in 0..PANELS {
                        let line = panel * panel_length + segment * quads_per_segment + index;
                        // SAFETY: each panel has a line for every quad, and lines are aligned.
                        weights[panel] =
                            unsafe { _mm512_load_si512(lines.as_ptr().add(line).cast()) };
                    }
                    let offset = segment * operands.rows.segment_stride + 4 * index;
                    for row in 0..TILE_ROWS {
                        // SAFETY: `Int8Matrix::multiply` checked every row's bounds.
                        let values = _mm512_set1_epi32(unsafe {
                            read_quad(operands, row_offsets[row] + offset)
                        });
                        for panel in 0..PANELS {
                            sums[row][panel] =
                                _mm512_dpbusd_epi32(sums[row][panel], values, weights[panel]);
                        }
                    }
                }
            }
            for row in 0..TILE_ROWS {
                for panel in 0..PANELS {
                    operands.store_sums(
                        i32x16::simd_from(simd, sums[row][panel]),
                        first_row + row,
                        first_panel + panel,
                        output,
                    );
                }
            }
        }
    }
);

kernel!(
    pub(super) fn multiply_avx2(simd: Avx2, operands: &Operands, output: &mut [[f32; LANES]]) {
        let ones = _mm256_set1_epi16(1);
        for panel in operands.panels.clone() {
            let (low, high) = operands.compute_initial_sums(simd, panel).split();
            for first_row in (0..operands.rows.starts.len()).step_by(TILE_ROWS) {
                let row_offsets = operands.get_row_offsets(first_row);
                let mut sums: [[__m256i; 2]; TILE_ROWS] = [[low.into(), high.into()]; TILE_ROWS];
                let mut steps = operands.get_panel_lines(panel, 1).as_chunks::<4>().0.iter();
                for segment in 0..operands.matrix.segment_count {
                    for (step, lines) in (0..operands.matrix.steps_per_segment).zip(&mut steps) {
                        let offset = segment * operands.rows.segment_stride + step * DEPTH_STEP;
                        // SAFETY: a line is two aligned vectors of plain bytes.
                        let weights = unsafe {
                            &*std::ptr::from_ref::<[CacheLine; 4]>(lines)
                                .cast::<[[__m256i; 2]; 4]>()
                        };
                        for row in 0..TILE_ROWS {
                            let mut partial_sums = [_mm256_setzero_si256(); 2];
                            for index in 0..4 {
                                // SAFETY: `Int8Matrix::multiply` checked every row's bounds.
                                let values = _mm256_set1_epi32(unsafe {
                                    read_quad(operands, row_offsets[row] + offset + 4 * index)
                                });
                                for half in 0..2 {
                                    let pairs = _mm256_maddubs_epi16(values, weights[index][half]);
                                    partial_sums[half] =
                                        _mm256_add_epi16(partial_sums[half], pairs);
                                }
                            }
                            for half in 0..2 {
                                sums[row][half] = _mm256_add_epi32(
                                    sums[row][half],
                                    _mm256_madd_epi16(partial_sums[half], ones),
                                );
                            }
                        }
                    }
                }
                for (row, [low, high]) in sums.into_iter().enumerate() {
                    let sums = i32x8::simd_from(simd, low).combine(i32x8::simd_from(simd, high));
                    operands.store_sums(sums, first_row + row, panel, output);
                }
            }
        }
    }
);
