//! Non-maximum suppression: thins the ridges of a contour map E.
//!
//! The normal is θ = ½ atan2(−2 S_xy, S_yy − S_xx), from the Hessian of S = T_4 ∗ E. A pixel is
//! zeroed if 1.01 E is below E one pixel away along ±θ. The outer five pixels fade to zero.

use fearless_simd::dispatch;
use rayon::prelude::*;
use veduta_kernels::{Result, isa, require};

use crate::plane::{Filter, Plane, reflect_index};

/// The summed radii of the smoothing and the second differences.
const MARGIN: usize = 4 + 2;
const BAND_HEIGHT: usize = 64;

/// Returns the row-major `map`, with all but the local maxima across each ridge set to zero.
pub fn suppress_non_maxima(map: &[f32], width: usize) -> Result<Vec<f32>> {
    require!(
        width > 0 && !map.is_empty() && map.len().is_multiple_of(width),
        "the map is empty or not rectangular"
    );
    let height = map.len() / width;
    let reflect =
        |position: usize, length| reflect_index(position as isize - MARGIN as isize, length);
    let columns: Vec<usize> = (0..width + 2 * MARGIN).map(|x| reflect(x, width)).collect();
    let compute_fade =
        |position: usize, length: usize| position.min(length - 1 - position).min(5) as f32 / 5.0;
    let mut maxima = vec![0.0; map.len()];
    let bands = maxima.par_chunks_mut(BAND_HEIGHT * width).enumerate();
    bands.for_each_init(<[Plane; 2]>::default, |[raw, smoothed], (band, maxima)| {
        let (top, rows) = (band * BAND_HEIGHT, maxima.len() / width + 2 * MARGIN);
        raw.reshape(columns.len(), rows);
        smoothed.reshape(columns.len(), rows);
        for y in 0..rows {
            let source = &map[reflect(top + y, height) * width..][..width];
            raw.row_mut(y)
                .iter_mut()
                .zip(&columns)
                .for_each(|(value, &x)| *value = source[x]);
        }
        let mut filter = Filter::<4>::triangle(columns.len());
        for y in 4..rows - 4 {
            dispatch!(isa::get_level(), simd =>
                filter.filter_row(simd, raw, y, smoothed.row_mut(y)));
        }
        for (y, row) in maxima.chunks_mut(width).enumerate() {
            dispatch!(isa::get_level(), _simd => suppress_row(raw, smoothed, y + MARGIN, row));
            for (x, value) in row.iter_mut().enumerate() {
                *value *= compute_fade(x, width) * compute_fade(top + y, height);
            }
        }
    });
    Ok(maxima)
}

#[inline(always)]
fn suppress_row(raw: &Plane, smoothed: &Plane, y: usize, output: &mut [f32]) {
    let width = output.len();
    let shift_row = |plane, dx: isize, dy: isize| {
        &Plane::row(plane, y.wrapping_add_signed(dy))[MARGIN.wrapping_add_signed(dx)..][..width]
    };
    let [west, east, north, south] =
        [(-2, 0), (2, 0), (0, -2), (0, 2)].map(|(dx, dy)| shift_row(smoothed, dx, dy));
    let corners = [(-1, -1), (1, -1), (-1, 1), (1, 1)].map(|(dx, dy)| shift_row(smoothed, dx, dy));
    let neighbourhood = [-1, 0, 1].map(|dy| [-1, 0, 1].map(|dx| shift_row(raw, dx, dy)));
    for x in 0..width {
        let cos_double = north[x] + south[x] - west[x] - east[x];
        let sin_double = 2.0 * (corners[1][x] + corners[2][x] - corners[0][x] - corners[3][x]);
        let cos_double =
            cos_double / (cos_double * cos_double + sin_double * sin_double + 1e-30).sqrt();
        let normal_x = (0.5 + 0.5 * cos_double).max(0.0).sqrt();
        let normal_y = (0.5 - 0.5 * cos_double).max(0.0).sqrt();
        let centre = neighbourhood[1][1][x];
        let interpolate_towards = |column: usize, row: usize| {
            let near = centre + normal_x * (neighbourhood[1][column][x] - centre);
            let far = neighbourhood[row][1][x]
                + normal_x * (neighbourhood[row][column][x] - neighbourhood[row][1][x]);
            near + normal_y * (far - near)
        };
        let (falling, rising) = (
            interpolate_towards(2, 2).max(interpolate_towards(0, 0)),
            interpolate_towards(2, 0).max(interpolate_towards(0, 2)),
        );
        let neighbour_max = if sin_double >= 0.0 { falling } else { rising };
        output[x] = if 1.01 * centre < neighbour_max {
            0.0
        } else {
            centre
        };
    }
}
