//! Per-pixel channel arithmetic, row by row and branch-free, so that it vectorises.

use fearless_simd::{f32x16, prelude::*, u32x16};
use fearless_simd_macros::simd;

use crate::plane::Plane;

/// The byte that encodes zero chroma.
pub const NEUTRAL_CHROMA: u8 = 128;

/// Returns L / 270 for the luminance `y` in [0, 1].
#[inline(always)]
fn compute_lightness(y: f32) -> f32 {
    // One step of Halley's method brings this estimate of the cube root within 0.03%.
    let estimate = 0.6 * y.sqrt().sqrt() + 0.4 * y.sqrt();
    let cube = estimate * estimate * estimate;
    let root = estimate * (cube + 2.0 * y) / (2.0 * cube + y + 1e-20);
    let l = if y > 0.008856 {
        116.0 * root - 16.0
    } else {
        903.3 * y
    };
    l * (1.0 / 270.0)
}

/// Replaces R, G and B in [0, 255] by L, u and v divided by 270.
#[simd]
pub fn convert_rgb_to_luv<S: Simd>(_: S, red: &mut [f32], green: &mut [f32], blue: &mut [f32]) {
    for ((r, g), b) in red.iter_mut().zip(green).zip(blue) {
        let x = 0.4306 * *r + 0.3416 * *g + 0.1783 * *b;
        let y = 0.2220 * *r + 0.7067 * *g + 0.0713 * *b;
        let z = 0.0202 * *r + 0.1296 * *g + 0.9392 * *b;
        let l = compute_lightness(y * (1.0 / 255.0));
        let scale = 1.0 / (x + 15.0 * y + 3.0 * z + 1e-20);
        *r = l;
        *g = 13.0 * l * (4.0 * x * scale - 0.197833);
        *b = 13.0 * l * (9.0 * y * scale - 0.468331);
    }
}

/// Replaces grey levels in [0, 255] by L / 270.
#[simd]
pub fn convert_grey_to_lightness<S: Simd>(_: S, values: &mut [f32]) {
    for value in values {
        *value = compute_lightness(*value * (1.0 / 255.0));
    }
}

/// Writes row `y` of the strongest gradient among `planes`: its magnitude, then the weight of the
/// nearest diagonal (negative for 135°) and that of the nearest axis (negative for 90°).
#[simd]
pub fn compute_gradient_row<S: Simd>(simd: S, planes: &[Plane], y: usize, output: &mut [Plane; 3]) {
    let [magnitudes, diagonals, axes] = output.each_mut().map(|plane| plane.row_mut(y));
    let (zero, stride) = (f32x16::splat(simd, 0.0), magnitudes.len());
    for x in (0..stride).step_by(16) {
        let (mut gx, mut gy, mut energy) = (zero, zero, zero);
        for plane in planes {
            let rows = &plane.rows_from(y - 1)[x..][..2 * stride + 16];
            let load_at = |offset: usize| f32x16::from_slice(simd, &rows[offset..][..16]);
            let (dx, dy) = (
                load_at(stride + 1) - load_at(stride - 1),
                load_at(2 * stride) - load_at(0),
            );
            let candidate = dx * dx + dy * dy;
            let is_stronger = candidate.simd_gt(energy);
            (gx, gy, energy) = (
                is_stronger.select(dx, gx),
                is_stronger.select(dy, gy),
                energy.max(candidate),
            );
        }
        let (abs_gx, abs_gy) = (gx.abs(), gy.abs());
        let ratio = abs_gx.min(abs_gy) / abs_gx.max(abs_gy).max(1e-20);
        // atan(ratio) / 45°, within 0.002.
        let diagonal_weight = ratio + ratio * (-ratio + 1.0) * (ratio * 0.0844 + 0.3116);
        (energy.sqrt() * 0.5).store_slice(&mut magnitudes[x..][..16]);
        diagonal_weight
            .copysign(gx * gy)
            .store_slice(&mut diagonals[x..][..16]);
        (-diagonal_weight + 1.0)
            .copysign(abs_gx - abs_gy)
            .store_slice(&mut axes[x..][..16]);
    }
}

/// Writes row `y` of the normalised magnitude and, if `output` has five planes, its orientations.
#[simd]
pub fn split_orientations<S: Simd>(
    _: S,
    gradient: &[Plane; 3],
    local_means: &[f32],
    y: usize,
    output: &mut [Plane],
) {
    let (normalised, orientations) = output.split_at_mut(1);
    let normalised = normalised[0].row_mut(y);
    for ((value, magnitude), mean) in normalised
        .iter_mut()
        .zip(gradient[0].row(y))
        .zip(local_means)
    {
        *value = magnitude / (mean + 0.01);
    }
    for (plane, (source, sign)) in
        orientations
            .iter_mut()
            .zip([(2, 1.0), (1, 1.0), (2, -1.0), (1, -1.0)])
    {
        let weights = gradient[source].row(y);
        for ((value, weight), magnitude) in
            plane.row_mut(y).iter_mut().zip(weights).zip(&*normalised)
        {
            *value = (sign * weight).max(0.0) * magnitude;
        }
    }
}

/// The quantisation of a channel to bytes. Chroma and magnitudes have finer steps near zero.
#[derive(Clone, Copy)]
pub enum Encoding {
    Lightness,
    Chroma,
    Magnitude,
}

impl Encoding {
    /// Returns the bytes of the first 16 `values`, each in the low bits of a lane.
    #[inline(always)]
    fn quantise_vector<S: Simd>(self, simd: S, values: &[f32]) -> u32x16<S> {
        let value = f32x16::from_slice(simd, &values[..16]);
        let level = match self {
            Self::Lightness => value * (2.55 * 270.0),
            Self::Chroma => {
                value * 175.0 / (value.abs() + 70.0 / 270.0) + f32::from(NEUTRAL_CHROMA)
            }
            Self::Magnitude => value.sqrt() * 160.0,
        };
        // Adding 2²³ rounds, and leaves the integer in the low bits.
        (level.clamp(0.0, 255.0) + 8_388_608.0).to_bits()
    }
}

/// Quantises the leading `values` into `bytes`, whose length must be at least 32.
#[simd]
pub fn encode_row<S: Simd>(simd: S, values: &[f32], encoding: Encoding, bytes: &mut [u8]) {
    for block in 0..bytes.len().div_ceil(32) {
        let start = (32 * block).min(bytes.len() - 32);
        let halves = [&values[start..], &values[start + 16..]];
        let (low, high) = encoding
            .quantise_vector(simd, halves[0])
            .narrow(encoding.quantise_vector(simd, halves[1]))
            .split();
        low.narrow(high).store_slice(&mut bytes[start..][..32]);
    }
}
