//! Planes of floats, and separable filters on them.

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;

/// Row strides are a multiple of this, so that filters need no remainder loops.
const BLOCK_SIZE: usize = 16;
/// The maximum radius of a filter.
const MAX_RADIUS: usize = 16;

/// Maps `position` into `0..length` by symmetric padding, which repeats the end pixels.
pub fn reflect_index(position: isize, length: usize) -> usize {
    let wrapped = position.rem_euclid(2 * length as isize) as usize;
    wrapped.min(2 * length - 1 - wrapped)
}

/// An f32 plane with cache-line-aligned rows. Unwritten values are finite but unspecified.
#[derive(Default)]
pub struct Plane {
    values: Vec<f32>,
    start: usize,
    stride: usize,
}

impl Plane {
    /// Resizes to at least `width × height`, reusing the allocation if it is large enough.
    pub fn reshape(&mut self, width: usize, height: usize) {
        self.stride = width.next_multiple_of(BLOCK_SIZE);
        let length = self.stride * height + BLOCK_SIZE;
        if self.values.len() < length {
            self.values = vec![0.0; length];
        }
        self.start = self.values.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    }

    #[inline(always)]
    pub fn rows_from(&self, y: usize) -> &[f32] {
        &self.values[self.start + y * self.stride..]
    }

    #[inline(always)]
    pub fn row(&self, y: usize) -> &[f32] {
        &self.rows_from(y)[..self.stride]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, y: usize) -> &mut [f32] {
        &mut self.values[self.start + y * self.stride..][..self.stride]
    }
}

/// A symmetric, separable filter that yields one row at a time, so its two passes stay in cache.
pub struct Filter<const RADIUS: usize> {
    centre: f32,
    /// The taps from the centre's neighbour outwards.
    side_taps: [f32; RADIUS],
    line: Plane,
}

impl<const RADIUS: usize> Filter<RADIUS> {
    /// T_r for planes of `width` pixels: its taps are (r + 1 − |i|) / (r + 1)².
    pub fn triangle(width: usize) -> Self {
        Self::new(width, |i| RADIUS as f32 + 1.0 - i)
    }

    /// A Gaussian truncated at `RADIUS`, for planes of `width` pixels.
    pub fn gaussian(sigma: f32, width: usize) -> Self {
        Self::new(width, |i| (-0.5 * (i / sigma).powi(2)).exp())
    }

    fn new(width: usize, tap: impl Fn(f32) -> f32) -> Self {
        let side_taps: [f32; RADIUS] = std::array::from_fn(|i| tap(i as f32 + 1.0));
        let sum = tap(0.0) + 2.0 * side_taps.iter().sum::<f32>();
        let mut line = Plane::default();
        line.reshape(width + 2 * MAX_RADIUS, 1);
        Self {
            centre: tap(0.0) / sum,
            side_taps: side_taps.map(|side| side / sum),
            line,
        }
    }

    /// Writes row `y` of the filtered `plane`. Columns within `RADIUS` of a side are unspecified.
    #[inline(always)]
    pub fn filter_row<S: Simd>(&mut self, simd: S, plane: &Plane, y: usize, output: &mut [f32]) {
        let (taps, stride) = ((self.centre, self.side_taps), plane.stride);
        let line = self.line.row_mut(0);
        correlate_line(
            simd,
            plane.rows_from(y - RADIUS),
            stride,
            taps,
            &mut line[MAX_RADIUS..][..stride],
        );
        correlate_line(simd, &line[MAX_RADIUS - RADIUS..], 1, taps, output);
    }
}

/// `output[i] = Σ_k tap(k − RADIUS) · input[i + k · step]`.
#[simd]
fn correlate_line<S: Simd, const RADIUS: usize>(
    simd: S,
    input: &[f32],
    step: usize,
    (centre, side_taps): (f32, [f32; RADIUS]),
    output: &mut [f32],
) {
    let output = output.as_chunks_mut::<BLOCK_SIZE>().0;
    let block_count = output.len();
    let shift_input = |k: usize| &input[k * step..].as_chunks::<BLOCK_SIZE>().0[..block_count];
    let middle = shift_input(RADIUS);
    let mut pairs = [(middle, middle); RADIUS];
    for k in 0..RADIUS {
        pairs[k] = (shift_input(RADIUS - 1 - k), shift_input(RADIUS + 1 + k));
    }
    for block in 0..block_count {
        let mut sum = f32x16::load_array_ref(simd, &middle[block]) * centre;
        for k in 0..RADIUS {
            let before = f32x16::load_array_ref(simd, &pairs[k].0[block]);
            sum = (before + f32x16::load_array_ref(simd, &pairs[k].1[block]))
                .mul_add(side_taps[k], sum);
        }
        sum.store_array(&mut output[block]);
    }
}
