//! Tiled contour detection, for photos of any size.

use std::cell::Cell;
use std::ops::Range;

use rayon::prelude::*;
use veduta_image::ImageView;
use veduta_kernels::{Monitor, Result, require};

use crate::channels::{Channels, Workspace};
use crate::forest::{EarlyExit, Forest};

/// The maximum side of a tile, in pixels.
const MAX_TILE_SIZE: usize = 512;
/// In a tile with fewer rows, the margins would be most of the work.
const MIN_TILE_ROWS: usize = 64;
/// The forest is evaluated at every second pixel of every second row.
const STEP: usize = 2;

thread_local! {
    static WORKSPACE: Cell<Workspace> = Cell::default();
}

/// Evaluates `depth` values at every `step`-th pixel of every `step`-th row.
fn evaluate_tiles(
    photo: ImageView,
    (step, depth): (usize, usize),
    monitor: &Monitor,
    evaluate: impl Fn(Channels) -> Result<Vec<f32>> + Sync,
) -> Result<Vec<f32>> {
    let (columns, rows) = (photo.width().div_ceil(step), photo.height().div_ceil(step));
    let max_tile_points = (MAX_TILE_SIZE / step).max(1);
    let tile_columns = columns.div_ceil(columns.div_ceil(max_tile_points));
    let tiles_per_row = columns.div_ceil(tile_columns);
    // A small photo is split further, to give every thread a tile. The values do not change.
    let min_tiles_per_column =
        (rayon::current_num_threads() / tiles_per_row).min(photo.height() / MIN_TILE_ROWS);
    let tile_rows = rows.div_ceil(rows.div_ceil(max_tile_points).max(min_tiles_per_column));
    let to_pixel_range = |first: usize, count: usize| -> Range<usize> {
        first * step..(first + count - 1) * step + 1
    };
    let mut grid = vec![0.0; columns * rows * depth];
    let mut tiles: Vec<Vec<&mut [f32]>> = Vec::new();
    tiles.resize_with(tiles_per_row * rows.div_ceil(tile_rows), Vec::new);
    for (y, row) in grid.chunks_mut(columns * depth).enumerate() {
        for (x, segment) in row.chunks_mut(tile_columns * depth).enumerate() {
            tiles[y / tile_rows * tiles_per_row + x].push(segment);
        }
    }
    tiles
        .into_par_iter()
        .enumerate()
        .try_for_each(|(index, segments)| {
            if monitor.is_cancelled() {
                return Ok(());
            }
            let length = segments[0].len();
            let xs = to_pixel_range(index % tiles_per_row * tile_columns, length / depth);
            let ys = to_pixel_range(index / tiles_per_row * tile_rows, segments.len());
            let mut workspace = WORKSPACE.take();
            let values = evaluate(workspace.compute_channels(photo, xs, ys))?;
            WORKSPACE.set(workspace);
            for (segment, values) in segments.into_iter().zip(values.chunks(length)) {
                segment.copy_from_slice(values);
            }
            Ok(())
        })?;
    Ok(grid)
}

/// Returns each token's probability, then the background's, at every `step`-th pixel and row.
pub fn predict_token_probabilities(
    forest: &Forest,
    photo: ImageView,
    step: usize,
    monitor: &Monitor,
) -> Result<Vec<f32>> {
    require!(step > 0, "step must be positive");
    evaluate_tiles(photo, (step, forest.class_count()), monitor, |channels| {
        forest.predict_probabilities(channels, step)
    })
}

/// Returns 1 − P(background) at every pixel, averaged over copies of `photo` at `scales`.
///
/// If `monitor` is cancelled, the result is unspecified.
pub fn detect_contours(
    forest: &Forest,
    photo: ImageView,
    scales: &[f32],
    early_exit: Option<EarlyExit>,
    monitor: &Monitor,
) -> Result<Vec<f32>> {
    require!(
        !scales.is_empty() && scales.iter().all(|scale| (0.1..=4.0).contains(scale)),
        "scales must lie between 0.1 and 4"
    );
    let (width, height) = (photo.width(), photo.height());
    let mut map = vec![0.0; width * height];
    for &scale in scales.iter().take_while(|_| !monitor.is_cancelled()) {
        let scale_length = |length: usize| ((length as f32 * scale).round() as usize).max(1);
        let resized =
            (scale != 1.0).then(|| photo.resize(scale_length(width), scale_length(height)));
        let view = resized.as_ref().map_or(photo, |image| image.view());
        let grid = evaluate_tiles(view, (STEP, 1), monitor, |channels| {
            forest.predict_strengths(channels, STEP, early_exit)
        })?;
        let (xs, ys) = (
            compute_taps(width, view.width()),
            compute_taps(height, view.height()),
        );
        add_interpolated(
            &grid,
            view.width().div_ceil(STEP),
            &xs,
            &ys,
            1.0 / scales.len() as f32,
            &mut map,
        );
    }
    Ok(map)
}

/// The three grid points nearest to a pixel, and their weights.
type Taps = [(u32, f32); 3];

/// Returns the taps of each of `length` pixels, on the grid of a copy of `scaled_length` pixels.
///
/// The weights are the quadratic B-spline, which at scale 1 is bilinear interpolation followed by
/// T_1. Bilinear interpolation alone would put every ridge on the grid.
fn compute_taps(length: usize, scaled_length: usize) -> Vec<Taps> {
    let last = ((scaled_length - 1) / STEP) as f64;
    let compute_pixel_taps = |pixel: usize| {
        let position =
            ((pixel as f64 + 0.5) * (scaled_length as f64 / length as f64) - 0.5) / STEP as f64;
        let nearest = (position + 0.5).floor();
        let t = (position - nearest) as f32;
        let weights = [
            0.5 * (0.5 - t).powi(2),
            0.75 - t * t,
            0.5 * (0.5 + t).powi(2),
        ];
        [0, 1, 2].map(|k| {
            (
                (nearest + k as f64 - 1.0).clamp(0.0, last) as u32,
                weights[k],
            )
        })
    };
    (0..length).map(compute_pixel_taps).collect()
}

fn add_interpolated(
    grid: &[f32],
    columns: usize,
    column_taps: &[Taps],
    row_taps: &[Taps],
    weight: f32,
    map: &mut [f32],
) {
    let rows = map
        .par_chunks_mut(column_taps.len())
        .zip(row_taps)
        .with_min_len(64);
    rows.for_each_init(Vec::new, |line, (row, taps)| {
        line.clear();
        line.resize(columns, 0.0);
        for &(y, tap_weight) in taps {
            for (sum, value) in line.iter_mut().zip(&grid[y as usize * columns..]) {
                *sum += weight * tap_weight * value;
            }
        }
        for (value, taps) in row.iter_mut().zip(column_taps) {
            let sum = taps.iter().fold(*value, |sum, &(x, tap_weight)| {
                sum + tap_weight * line[x as usize]
            });
            *value = sum.min(1.0);
        }
    });
}
