//! Texture and colour cells of 4×4 pixels, from which Fisher descriptors are built.
//!
//! Each pixel has a few filter responses. A cell is their mean under a triangular window that
//! extends to the neighbouring cell centres, four pixels away. Edge pixels are replicated.
//!
//! - [`compute_gradient_cells`]: the gradient is decomposed onto the two nearest of eight
//!   directions (channel k points 45k° from +x towards +y), which needs no angle or square root.
//! - [`compute_ridge_cells`]: the positive and negative parts of the second difference along 0°,
//!   45°, 90° and 135°. Channels 0–3 respond to bright lines across that direction, 4–7 to dark.
//! - [`compute_pattern_cells`]: soft, contrast-invariant local binary patterns. With uₖ and dₖ in
//!   [0, 1] the degree to which the neighbour in direction k is brighter or darker, channels 0–3
//!   are uₖuₖ₊₄, 4–7 are dₖdₖ₊₄, and 8–15 are uₖdₖ₊₄.
//! - [`compute_colour_cells`]: mean and standard deviation of brightness and two opponent colours.
//! - [`compute_colour_gradient_cells`]: the eight gradient magnitudes of each of those three.
//!
//! All but [`compute_colour_cells`] return square roots, so that the Euclidean distance between
//! cells is the Hellinger distance.

use std::f32::consts::SQRT_2;

use fearless_simd::{dispatch, prelude::*};
use veduta_kernels::isa;

use crate::pooling::{PaddedPlanes, PixelVector, ResponseFilter, pool_responses};
use crate::{CellGrid, ImageView};

/// Pixel offsets (dx, dy) along 0°, 45°, 90° and 135°.
const AXES: [(isize, isize); 4] = [(1, 0), (1, 1), (0, 1), (-1, 1)];
/// The difference in grey levels at which uₖ or dₖ saturates at 1.
const SATURATING_DIFFERENCE: i16 = 3;
/// Scales from [`PaddedPlanes::from_opponent_colours`] to half the brightness, red − green, and
/// yellow − blue.
const OPPONENT_SCALES: [f32; 3] = [1.0 / 6.0, 1.0, 0.5];

/// Returns 8 channels: the directed gradient magnitudes of the luma.
pub fn compute_gradient_cells(image: ImageView) -> CellGrid {
    compute_cells::<_, 8, 8>(&PaddedPlanes::from_luma(image), GradientFilter(&[1.0]))
}

/// Returns 8 channels: four bright-line and four dark-line responses of the luma.
pub fn compute_ridge_cells(image: ImageView) -> CellGrid {
    compute_cells::<_, 2, 8>(&PaddedPlanes::from_luma(image), RidgeFilter)
}

/// Returns 16 channels: the frequencies of valley, ridge and slope patterns in the luma.
pub fn compute_pattern_cells(image: ImageView) -> CellGrid {
    compute_cells::<_, 4, 16>(&PaddedPlanes::from_luma(image), PatternFilter)
}

/// Returns 6 channels: the means of brightness, red − green and yellow − blue, then twice their
/// standard deviations.
pub fn compute_colour_cells(image: ImageView) -> CellGrid {
    compute_cells::<_, 4, 6>(&PaddedPlanes::from_opponent_colours(image), ColourFilter)
}

/// Returns 24 channels: eight directed gradient magnitudes for each of brightness, red − green and
/// yellow − blue.
pub fn compute_colour_gradient_cells(image: ImageView) -> CellGrid {
    // Chroma varies far less than brightness, so its gradients get twice the weight.
    let [brightness, red_green, yellow_blue] = OPPONENT_SCALES;
    let scales = [brightness, 2.0 * red_green, 2.0 * yellow_blue];
    compute_cells::<_, 8, 24>(
        &PaddedPlanes::from_opponent_colours(image),
        GradientFilter(&scales),
    )
}

fn compute_cells<R: ResponseFilter<GROUP_SIZE>, const GROUP_SIZE: usize, const CHANNELS: usize>(
    planes: &PaddedPlanes,
    filter: R,
) -> CellGrid {
    dispatch!(isa::get_level(), simd =>
        pool_responses::<_, R, GROUP_SIZE, CHANNELS>(simd, planes, &filter))
}

/// One response group per plane. The slice holds the scale of each plane.
struct GradientFilter<'a>(&'a [f32]);

impl ResponseFilter<8> for GradientFilter<'_> {
    fn group_count(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn compute_responses<S: Simd>(&self, pixels: PixelVector<S>, plane: usize) -> [S::i16s; 8] {
        let gx = pixels.load_shifted(plane, 1, 0) - pixels.load_shifted(plane, -1, 0);
        let gy = pixels.load_shifted(plane, 0, 1) - pixels.load_shifted(plane, 0, -1);
        let mut components = [
            gx - gy.abs(),
            gx.min(gy),
            gy - gx.abs(),
            gy.min(-gx),
            -gx - gy.abs(),
            -gx.max(gy),
            -gy - gx.abs(),
            gx.min(-gy),
        ];
        for component in &mut components {
            *component = component.max(0);
        }
        components
    }

    #[inline(always)]
    fn write_channels<S: Simd>(&self, means: [S::f32s; 8], plane: usize, cell: &mut [S::f32s]) {
        for direction in 0..8 {
            let scale = self.0[plane] * [1.0, SQRT_2][direction % 2];
            cell[8 * plane + direction] = (means[direction] * scale).sqrt();
        }
    }
}

/// One response group per entry of [`AXES`].
struct RidgeFilter;

impl ResponseFilter<2> for RidgeFilter {
    fn group_count(&self) -> usize {
        AXES.len()
    }

    #[inline(always)]
    fn compute_responses<S: Simd>(&self, pixels: PixelVector<S>, axis: usize) -> [S::i16s; 2] {
        let (dx, dy) = AXES[axis];
        let second_difference = (pixels.load_shifted(0, 0, 0) << 1)
            - pixels.load_shifted(0, dx, dy)
            - pixels.load_shifted(0, -dx, -dy);
        [second_difference.max(0), (-second_difference).max(0)]
    }

    #[inline(always)]
    fn write_channels<S: Simd>(
        &self,
        [bright, dark]: [S::f32s; 2],
        axis: usize,
        cell: &mut [S::f32s],
    ) {
        (cell[axis], cell[4 + axis]) = (bright.sqrt(), dark.sqrt());
    }
}

/// One response group per entry of [`AXES`].
struct PatternFilter;

impl ResponseFilter<4> for PatternFilter {
    fn group_count(&self) -> usize {
        AXES.len()
    }

    #[inline(always)]
    fn compute_responses<S: Simd>(&self, pixels: PixelVector<S>, axis: usize) -> [S::i16s; 4] {
        let ((dx, dy), centre) = (AXES[axis], pixels.load_shifted(0, 0, 0));
        let forward = (pixels.load_shifted(0, dx, dy) - centre)
            .max(-SATURATING_DIFFERENCE)
            .min(SATURATING_DIFFERENCE);
        let backward = (pixels.load_shifted(0, -dx, -dy) - centre)
            .max(-SATURATING_DIFFERENCE)
            .min(SATURATING_DIFFERENCE);
        let (forward_brighter, backward_brighter) = (forward.max(0), backward.max(0));
        let (forward_darker, backward_darker) =
            (forward_brighter - forward, backward_brighter - backward);
        [
            forward_brighter * backward_brighter,
            forward_darker * backward_darker,
            forward_brighter * backward_darker,
            backward_brighter * forward_darker,
        ]
    }

    #[inline(always)]
    fn write_channels<S: Simd>(&self, means: [S::f32s; 4], axis: usize, cell: &mut [S::f32s]) {
        for pattern in 0..4 {
            cell[4 * pattern + axis] =
                means[pattern].sqrt() * (1.0 / f32::from(SATURATING_DIFFERENCE));
        }
    }
}

/// One response group per plane. v² would overflow 16-bit sums, so with |v| = 32a + b, the
/// responses are v, a², ab and b².
struct ColourFilter;

impl ResponseFilter<4> for ColourFilter {
    fn group_count(&self) -> usize {
        OPPONENT_SCALES.len()
    }

    #[inline(always)]
    fn compute_responses<S: Simd>(&self, pixels: PixelVector<S>, plane: usize) -> [S::i16s; 4] {
        let value = pixels.load_shifted(plane, 0, 0);
        let (high, low) = (value.abs() >> 5, value.abs() & 31);
        [value, high * high, high * low, low * low]
    }

    #[inline(always)]
    fn write_channels<S: Simd>(&self, means: [S::f32s; 4], plane: usize, cell: &mut [S::f32s]) {
        let ([mean, high_squares, cross_terms, low_squares], scale) =
            (means, OPPONENT_SCALES[plane]);
        let mean_square = high_squares.mul_add(1024.0, cross_terms.mul_add(64.0, low_squares));
        cell[plane] = mean * scale;
        cell[3 + plane] = (mean_square - mean * mean).max(0.0).sqrt() * (2.0 * scale);
    }
}
