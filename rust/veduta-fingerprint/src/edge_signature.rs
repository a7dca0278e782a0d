//! Edge signatures: where a photo changes more sharply than is typical nearby. A watermark's edges
//! are at the same positions in every photo.
//!
//! The photo is sampled on a 128×128 grid, and three features are summed over 16 segments of each
//! line: brightness (green), stroke density (its absolute gradient along the line) and redness (red
//! minus green). A segment has an edge if the lines on either side differ by more than 1.5 times
//! the mean difference within 10 lines, plus 2 grey levels. Two lines make a cell.

use std::array::from_fn;

use fearless_simd::{dispatch, i32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::{Result, isa};

use crate::fingerprint::compute_row_stride;

const SIDE: usize = 128;
const FEATURE_COUNT: usize = 3;
const SEGMENT_COUNT: usize = 16;
const SEGMENT_LENGTH: usize = SIDE / SEGMENT_COUNT;
const NEIGHBOURHOOD_RADIUS: usize = 10;
/// Two grey levels, summed over a segment.
const MIN_CONTRAST: i32 = 2 * SEGMENT_LENGTH as i32;

/// One feature's sum over each segment of each line.
type SegmentSums = [[i32; SEGMENT_COUNT]; SIDE];

/// Returns the edge signature of row-major `pixels`, `width` wide, with 1 or 3 `channels`.
///
/// It has one bit per cell, most significant first, in the shape (rows or columns, rising or
/// falling, the three features, 64, 16).
pub fn compute_edge_signature(pixels: &[u8], width: usize, channels: usize) -> Result<Vec<u8>> {
    let stride = compute_row_stride(pixels, width, channels)?;
    Ok(dispatch!(isa::get_level(), simd => build_signature(simd, pixels, stride, channels)))
}

#[simd]
fn build_signature<S: Simd>(simd: S, pixels: &[u8], stride: usize, channels: usize) -> Vec<u8> {
    // Point sampling costs the same for any photo, and a segment's sum removes most aliasing.
    let sample_axis =
        |length: usize| -> [usize; SIDE] { from_fn(|index| (2 * index + 1) * length / (2 * SIDE)) };
    let offsets = sample_axis(stride / channels).map(|column| column * channels);
    let mut row_sums = [[[0; SEGMENT_COUNT]; SIDE]; FEATURE_COUNT];
    let mut transposed_sums = [[[0; SIDE]; SEGMENT_COUNT]; FEATURE_COUNT];
    let (mut green, mut redness) = ([0; SIDE], [0; SIDE]);
    for (y, source_y) in sample_axis(pixels.len() / stride).into_iter().enumerate() {
        let (row, previous_green) = (&pixels[source_y * stride..][..stride], green);
        for x in 0..SIDE {
            green[x] = i16::from(row[offsets[x] + channels / 2]);
        }
        for x in 0..SIDE * (channels / 3) {
            redness[x] = i16::from(row[offsets[x]]) - green[x];
        }
        let (mut x_gradient, mut y_gradient) = ([0; SIDE], [0; SIDE]);
        for x in 1..SIDE {
            x_gradient[x] = (green[x] - green[x - 1]).abs();
        }
        for x in 0..SIDE * y.min(1) {
            y_gradient[x] = (green[x] - previous_green[x]).abs();
        }
        let features = [
            (&green, &green),
            (&x_gradient, &y_gradient),
            (&redness, &redness),
        ];
        for (feature, (row_values, column_values)) in features.into_iter().enumerate() {
            let (segments, _) = row_values.as_chunks::<SEGMENT_LENGTH>();
            for (sum, segment) in row_sums[feature][y].iter_mut().zip(segments) {
                *sum = i32::from(segment.iter().sum::<i16>());
            }
            let sums = &mut transposed_sums[feature][y / SEGMENT_LENGTH];
            for (sum, value) in sums.iter_mut().zip(column_values) {
                *sum += value;
            }
        }
    }
    let column_sums =
        transposed_sums.map(|sums| from_fn(|x| from_fn(|segment| i32::from(sums[segment][x]))));
    let mut signature = vec![];
    for sums in [&row_sums, &column_sums] {
        let mut edges = [[[0; SIDE / 2]; 2]; FEATURE_COUNT];
        for feature in 0..FEATURE_COUNT {
            edges[feature] = detect_edges(simd, &sums[feature]);
        }
        for polarity in 0..2 {
            let masks = edges.iter().flat_map(|feature| feature[polarity]);
            signature.extend(masks.flat_map(|mask| mask.reverse_bits().to_be_bytes()));
        }
    }
    signature
}

/// Returns the rising and the falling edges, as one mask per pair of lines. Bit i is segment i.
#[inline(always)]
fn detect_edges<S: Simd>(simd: S, sums: &SegmentSums) -> [[u16; SIDE / 2]; 2] {
    let zeros = i32x16::splat(simd, 0);
    let (mut differences, mut prefix_sums) = ([zeros; SIDE], [zeros; SIDE + 1]);
    for line in 0..SIDE {
        if (1..SIDE - 1).contains(&line) {
            differences[line] = i32x16::from_slice(simd, &sums[line + 1])
                - i32x16::from_slice(simd, &sums[line - 1]);
        }
        prefix_sums[line + 1] = prefix_sums[line] + differences[line].abs();
    }
    let mut edges = [[0; SIDE / 2]; 2];
    for line in 0..SIDE {
        let start = line.saturating_sub(NEIGHBOURHOOD_RADIUS);
        let end = SIDE.min(line + NEIGHBOURHOOD_RADIUS + 1);
        // Both sides of the comparison are scaled by twice the line count, to stay in integers.
        let scale = 2 * (end - start) as i32;
        let threshold = (prefix_sums[end] - prefix_sums[start]) * 3 + scale * MIN_CONTRAST;
        let difference = differences[line] * scale;
        edges[0][line / 2] |= difference.simd_gt(threshold).to_bitmask() as u16;
        edges[1][line / 2] |= difference.simd_lt(-threshold).to_bitmask() as u16;
    }
    edges
}
