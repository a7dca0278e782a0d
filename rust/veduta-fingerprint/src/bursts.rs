//! Photos of one view: hand-held bursts, crops, mirrored copies, and a fixed camera's frames.
//!
//! A thumbnail is 32×32 mean lumas. Its detail is a high-pass filter of it: the local means of its
//! rows and columns are subtracted, which removes horizons and walls, and the rest is divided by
//! the local contrast. Two photos show one view if the correlation of their details exceeds 0.52 at
//! some shift of up to an eighth of the frame, with or without mirroring. Unrelated photos of one
//! class reach about 0.35, and shots that are shifted by 8% and rotated by 3° about 0.75.
//!
//! Each photo is compared only with the nearest neighbours of its 8×8 layout. They are found within
//! the leaves of random projection trees, so time grows as n log n.

use std::array::from_fn;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rayon::prelude::*;
use veduta_kernels::math::find_first_argmax;
use veduta_kernels::matmul::{Matrix, compute_gram};
use veduta_kernels::rows::compute_row_products;
use veduta_kernels::{Monitor, Result};

use crate::fingerprint::downsample_luma;

const SIDE: usize = 32;
const MAX_SHIFT: usize = SIDE / 8;
const MIN_CORRELATION: f32 = 0.52;
/// The length of a local mean's window, in cells.
const WINDOW_LENGTH: usize = 7;
/// Detail with less energy is rounding and compression noise, which correlates by chance.
const NOISE_ENERGY: f32 = 10.0;
const LAYOUT_SIDE: usize = 8;
const HALF_LAYOUT_LENGTH: usize = LAYOUT_SIDE * LAYOUT_SIDE / 2;
const CANDIDATES_PER_PHOTO: usize = 4;
const TREE_COUNT: usize = 4;
const MAX_LEAF_SIZE: usize = 1024;

/// A photo's mean luma over each cell of a 32×32 grid, in row-major order.
pub type Thumbnail = [u8; SIDE * SIDE];
type Grid = [f32; SIDE * SIDE];

/// Returns the thumbnail of row-major `pixels`, `width` wide, with 1 (grey) or 3 (RGB) `channels`.
pub fn compute_thumbnail(pixels: &[u8], width: usize, channels: usize) -> Result<Thumbnail> {
    downsample_luma(pixels, width, channels)
}

/// Returns pairs of indices of `thumbnails` that show one view.
///
/// The pairs connect the photos of each view, but are not all of its pairs.
pub fn find_same_views(thumbnails: &[Thumbnail], monitor: &Monitor) -> Result<Vec<[usize; 2]>> {
    let verify_candidates = |(photo, candidates): (usize, &Vec<Candidate>)| {
        monitor.check_cancelled()?;
        let template = Template::new(&extract_detail(&thumbnails[photo], false));
        let matches = candidates.iter().filter(|candidate| {
            let detail = extract_detail(&thumbnails[candidate.photo], candidate.is_mirrored);
            template.compute_correlation(&detail) > MIN_CORRELATION
        });
        Ok(matches.map(|candidate| [photo, candidate.photo]).collect())
    };
    let pairs: Result<Vec<Vec<_>>> = find_candidates(thumbnails, monitor)?
        .par_iter()
        .enumerate()
        .map(verify_candidates)
        .collect();
    Ok(pairs?.concat())
}

#[derive(Clone, Copy)]
struct Candidate {
    photo: usize,
    correlation: f32,
    is_mirrored: bool,
}

/// An 8×8 thumbnail of unit norm, split into the parts that mirroring preserves and negates.
struct Layout {
    even: [f32; HALF_LAYOUT_LENGTH],
    odd: [f32; HALF_LAYOUT_LENGTH],
}

impl Layout {
    fn new(thumbnail: &Thumbnail) -> Self {
        let mut cells = [[0.0; LAYOUT_SIDE]; LAYOUT_SIDE];
        for (index, &luma) in thumbnail.iter().enumerate() {
            let (y, x) = (index / SIDE, index % SIDE);
            cells[y * LAYOUT_SIDE / SIDE][x * LAYOUT_SIDE / SIDE] += f32::from(luma);
        }
        let mean = cells.as_flattened().iter().sum::<f32>() / (LAYOUT_SIDE * LAYOUT_SIDE) as f32;
        for row in &mut cells {
            // Most photos are brighter at the top, so the vertical gradient has half weight.
            let offset = (row.iter().sum::<f32>() / LAYOUT_SIDE as f32 + mean) / 2.0;
            row.iter_mut().for_each(|cell| *cell -= offset);
        }
        let energy: f32 = cells.as_flattened().iter().map(|cell| cell * cell).sum();
        let norm = (2.0 * energy + 1.0).sqrt();
        let [even, odd] = [1.0, -1.0].map(|sign: f32| {
            from_fn(|index| {
                let (row, x) = (&cells[index / (LAYOUT_SIDE / 2)], index % (LAYOUT_SIDE / 2));
                (row[x] + sign * row[LAYOUT_SIDE - 1 - x]) / norm
            })
        });
        Self { even, odd }
    }
}

/// Returns the approximate nearest neighbours of each thumbnail's layout, nearest first.
fn find_candidates(thumbnails: &[Thumbnail], monitor: &Monitor) -> Result<Vec<Vec<Candidate>>> {
    let layouts: Vec<_> = thumbnails.par_iter().map(Layout::new).collect();
    let mut candidates = vec![Vec::<Candidate>::new(); layouts.len()];
    let mut rng = Pcg64::seed_from_u64(0);
    let fits_one_leaf = layouts.len() <= MAX_LEAF_SIZE;
    for _ in 0..if fits_one_leaf { 1 } else { TREE_COUNT } {
        let leaves = split_into_leaves((0..layouts.len()).collect(), &layouts, &mut rng);
        let neighbours: Vec<_> = leaves
            .par_iter()
            .flat_map_iter(|leaf| search_leaf(leaf, &layouts))
            .collect();
        for (&photo, neighbours) in leaves.iter().flatten().zip(neighbours) {
            let nearest = &mut candidates[photo];
            nearest.extend(neighbours);
            nearest.sort_by(|first, second| {
                let by_correlation = second.correlation.total_cmp(&first.correlation);
                by_correlation.then(first.photo.cmp(&second.photo))
            });
            nearest.dedup_by_key(|candidate| candidate.photo);
            nearest.truncate(CANDIDATES_PER_PHOTO);
        }
        monitor.check_cancelled()?;
    }
    Ok(candidates)
}

/// Splits `photos` recursively at their median along the direction between two random ones.
fn split_into_leaves(
    mut photos: Vec<usize>,
    layouts: &[Layout],
    rng: &mut Pcg64,
) -> Vec<Vec<usize>> {
    if photos.len() <= MAX_LEAF_SIZE {
        return vec![photos];
    }
    let [first, second] = [(); 2].map(|()| &layouts[photos[rng.random_range(0..photos.len())]]);
    let direction: [f32; HALF_LAYOUT_LENGTH] = from_fn(|i| first.even[i] - second.even[i]);
    photos.sort_by_cached_key(|&photo| {
        let terms = layouts[photo].even.iter().zip(&direction);
        let projection: f32 = terms.map(|(value, weight)| value * weight).sum();
        (projection * 1e6) as i32
    });
    let upper_half = photos.split_off(photos.len() / 2);
    let mut leaves = split_into_leaves(photos, layouts, rng);
    leaves.extend(split_into_leaves(upper_half, layouts, rng));
    leaves
}

/// Returns the nearest neighbours within `leaf` of each of its photos, nearest first.
fn search_leaf(leaf: &[usize], layouts: &[Layout]) -> Vec<Vec<Candidate>> {
    let compute_products = |get_part: fn(&Layout) -> [f32; HALF_LAYOUT_LENGTH]| {
        let rows: Vec<_> = leaf.iter().map(|&i| get_part(&layouts[i])).collect();
        compute_gram(Matrix::from_rows(rows.as_flattened(), HALF_LAYOUT_LENGTH))
    };
    let even_products = compute_products(|layout| layout.even);
    let odd_products = compute_products(|layout| layout.odd);
    let find_nearest = |row: usize| {
        let even_row = &even_products[row * leaf.len()..][..leaf.len()];
        let odd_row = &odd_products[row * leaf.len()..][..leaf.len()];
        let mut nearest: Vec<Candidate> = vec![];
        for (column, (even, odd)) in even_row.iter().zip(odd_row).enumerate() {
            let correlation = even + odd.abs();
            let farthest = nearest.get(CANDIDATES_PER_PHOTO - 1);
            if farthest.is_none_or(|farthest| correlation > farthest.correlation) && column != row {
                let rank = nearest.partition_point(|nearer| nearer.correlation >= correlation);
                let candidate = Candidate {
                    photo: leaf[column],
                    correlation,
                    is_mirrored: *odd < 0.0,
                };
                nearest.insert(rank, candidate);
                nearest.truncate(CANDIDATES_PER_PHOTO);
            }
        }
        nearest
    };
    (0..leaf.len()).map(find_nearest).collect()
}

fn transpose_grid(grid: &Grid) -> Grid {
    from_fn(|index| grid[index % SIDE * SIDE + index / SIDE])
}

/// Applies a box filter of `length` cells to each column. Windows are cropped at the borders.
fn filter_columns(grid: &Grid, length: usize) -> Grid {
    let (rows, _) = grid.as_chunks::<SIDE>();
    let mut means = [0.0; SIDE * SIDE];
    for (y, mean_row) in means.as_chunks_mut::<SIDE>().0.iter_mut().enumerate() {
        let window = &rows[y.saturating_sub(length / 2)..(y + length.div_ceil(2)).min(SIDE)];
        let weight = 1.0 / window.len() as f32;
        for row in window {
            for (mean, cell) in mean_row.iter_mut().zip(row) {
                *mean += weight * cell;
            }
        }
    }
    means
}

fn extract_detail(thumbnail: &Thumbnail, is_mirrored: bool) -> Grid {
    let mirror_mask = if is_mirrored { SIDE - 1 } else { 0 };
    let mut detail: Grid = from_fn(|index| f32::from(thumbnail[index ^ mirror_mask]));
    for _ in ["columns", "rows"] {
        // Smoothing lets shifts by a fraction of a cell match.
        let smoothed = filter_columns(&detail, 2);
        let local_means = filter_columns(&smoothed, WINDOW_LENGTH);
        detail = transpose_grid(&from_fn(|index| smoothed[index] - local_means[index]));
    }
    let mut energy = detail.map(|cell| cell * cell);
    for _ in ["columns", "rows"] {
        energy = transpose_grid(&filter_columns(&energy, WINDOW_LENGTH));
    }
    from_fn(|index| detail[index] / (energy[index] + 1.0).sqrt())
}

/// The centre of a detail, which every shift keeps in the frame, with zeros between its rows.
struct Template {
    values: Vec<f32>,
    mask: Vec<f32>,
    energy: f32,
}

impl Template {
    fn new(detail: &Grid) -> Self {
        let (start, width) = (MAX_SHIFT * (SIDE + 1), SIDE - 2 * MAX_SHIFT);
        let mask: Vec<_> = (0..detail.len() - 2 * start)
            .map(|index| f32::from(index % SIDE < width))
            .collect();
        let terms = mask.iter().zip(&detail[start..]);
        let values: Vec<_> = terms.map(|(weight, value)| weight * value).collect();
        let energy = values.iter().map(|value| value * value).sum();
        Self {
            values,
            mask,
            energy,
        }
    }

    /// Returns the correlation with `detail` at the shift that maximises their dot product.
    fn compute_correlation(&self, detail: &Grid) -> f32 {
        let windows: Vec<_> = (0..=2 * MAX_SHIFT)
            .flat_map(|y| (0..=2 * MAX_SHIFT).map(move |x| y * SIDE + x))
            .map(|start| &detail[start..][..self.mask.len()])
            .collect();
        let products = compute_row_products(&windows, &self.values);
        let best = find_first_argmax(&products);
        let squares: Vec<_> = windows[best].iter().map(|value| value * value).collect();
        let energy = compute_row_products(&[&squares], &self.mask)[0];
        products[best] / ((self.energy + NOISE_ENERGY) * (energy + NOISE_ENERGY)).sqrt()
    }
}
