//! A photo's fingerprint: its mean luma over each cell of a 16×16 grid, in row-major order.
//!
//! Luma is 0.299 R + 0.587 G + 0.114 B. A pixel on a cell's border is weighted by its area on each
//! side, so the fingerprint hardly depends on the photo's size. The box filters of resizing
//! libraries round borders to whole pixels instead.

use fearless_simd::{Simd, dispatch};
use fearless_simd_macros::simd;
use veduta_kernels::{Result, isa, require};

/// The number of cells along each side of a fingerprint.
pub const FINGERPRINT_SIDE: usize = 16;

/// A photo's mean luma over each cell of a 16×16 grid, in row-major order.
pub type Fingerprint = [u8; FINGERPRINT_SIDE * FINGERPRINT_SIDE];

/// Returns the fingerprint of row-major `pixels`, `width` wide, with 1 (grey) or 3 (RGB) `channels`.
pub fn compute_fingerprint(pixels: &[u8], width: usize, channels: usize) -> Result<Fingerprint> {
    downsample_luma(pixels, width, channels)
}

/// Returns the byte length of a row of `pixels`, or an error if they do not have this shape.
pub(crate) fn compute_row_stride(pixels: &[u8], width: usize, channels: usize) -> Result<usize> {
    require!(
        matches!(channels, 1 | 3),
        "expected 1 or 3 channels, not {channels}"
    );
    let stride = width.saturating_mul(channels);
    require!(
        !pixels.is_empty() && pixels.len().is_multiple_of(stride),
        "{} bytes are not rows of {width} pixels",
        pixels.len()
    );
    Ok(stride)
}

/// Returns the mean luma over each cell of a square grid of `CELL_COUNT` cells.
pub(crate) fn downsample_luma<const CELL_COUNT: usize>(
    pixels: &[u8],
    width: usize,
    channels: usize,
) -> Result<[u8; CELL_COUNT]> {
    let side = const { CELL_COUNT.isqrt() };
    let stride = compute_row_stride(pixels, width, channels)?;
    let height = pixels.len() / stride;
    let mut cells = [0; CELL_COUNT];
    let mut column_sums = vec![0.0; stride];
    for (cell_y, cell_row) in cells.chunks_mut(side).enumerate() {
        column_sums.fill(0.0);
        for (y, weight) in compute_overlaps(cell_y, side, height) {
            let row = &pixels[y * stride..][..stride];
            dispatch!(isa::get_level(), simd => add_row(simd, &mut column_sums, row, weight));
        }
        for (cell_x, cell) in cell_row.iter_mut().enumerate() {
            let total: f32 = compute_overlaps(cell_x, side, width)
                .map(|(x, weight)| weight * compute_luma(&column_sums[x * channels..][..channels]))
                .sum();
            *cell = (total / (width * height) as f32 + 0.5) as u8;
        }
    }
    Ok(cells)
}

/// Yields the pixels that `cell` covers on an axis of `length` pixels and `side` cells, each with
/// its overlap in units of 1 / `side` pixels.
fn compute_overlaps(cell: usize, side: usize, length: usize) -> impl Iterator<Item = (usize, f32)> {
    let (start, end) = (cell * length, (cell + 1) * length);
    (start / side..end.div_ceil(side)).map(move |pixel| {
        let overlap = end.min((pixel + 1) * side) - start.max(pixel * side);
        (pixel, f32::from(overlap as u8))
    })
}

fn compute_luma(pixel: &[f32]) -> f32 {
    match *pixel {
        [red, green, blue] => 0.299 * red + 0.587 * green + 0.114 * blue,
        _ => pixel[0],
    }
}

#[simd]
fn add_row<S: Simd>(_: S, sums: &mut [f32], row: &[u8], weight: f32) {
    for (sum, &value) in sums.iter_mut().zip(row) {
        *sum += weight * f32::from(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Returns the mean of `cell` in the photo upscaled 16 times, where no border splits a pixel.
    fn compute_reference_mean(pixels: &[u8], width: usize, channels: usize, cell: usize) -> f32 {
        let (side, height) = (FINGERPRINT_SIDE, pixels.len() / (width * channels));
        let mut total = 0.0;
        for y in (cell / side * height..).take(height) {
            for x in (cell % side * width..).take(width) {
                let pixel = &pixels[(y / side * width + x / side) * channels..][..channels];
                total += compute_luma(&pixel.iter().copied().map(f32::from).collect::<Vec<_>>());
            }
        }
        total / (width * height) as f32
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 16,
            rng_seed: RngSeed::Fixed(0),
            ..ProptestConfig::default()
        })]

        #[test]
        fn fingerprint_equals_area_means_on_every_instruction_set(
            width in 1..50usize,
            height in 1..30usize,
            channels in prop::sample::select(&[1, 3][..]),
            bytes in prop::collection::vec(any::<u8>(), 50 * 30 * 3),
        ) {
            let pixels = &bytes[..width * height * channels];
            let fingerprint = compute_fingerprint(pixels, width, channels)?;
            for (cell, &value) in fingerprint.iter().enumerate() {
                let expected = compute_reference_mean(pixels, width, channels, cell);
                prop_assert!((f32::from(value) - expected).abs() < 0.51);
            }
            for level in isa::detect_levels() {
                let actual = isa::with_level(level, || compute_fingerprint(pixels, width, channels));
                prop_assert_eq!(actual?, fingerprint);
            }
        }
    }

    #[test]
    fn fingerprint_rejects_inconsistent_shapes() {
        for (length, width, channels) in [(0, 1, 1), (4, 0, 1), (4, 3, 1), (4, 2, 2)] {
            assert!(compute_fingerprint(&vec![0; length], width, channels).is_err());
        }
    }
}
