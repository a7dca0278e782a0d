//! Deconvolves the scores of overlapping windows into a class for each of the much smaller cells.
//!
//! A window's score s is modelled as the mean of its cells' scores f, which vary little between
//! cells of similar appearance. For each class, the conjugate gradient method minimises
//!
//! ```text
//! Σ_windows weight · (mean f − s)²  +  Σ_neighbours (1 / (1 + ‖Δ appearance‖² / c²) + floor) · (Δf)²
//! ```
//!
//! Averaging the windows over each cell would blur every boundary by a whole window; this inverts
//! that blur. The means exclude pixels with no data.

use std::ops::Range;

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_image::{ImageView, cells};
use veduta_kernels::math::load_vector;
use veduta_kernels::{LANES, Result, isa, require};

use crate::LabelGrid;

/// The number of appearance features per cell.
pub const APPEARANCE_LENGTH: usize = 4;
/// c, in grey levels.
const APPEARANCE_SCALE: f32 = 5.0;
/// The floor on the smoothness weight, so that scores still diffuse across any edge.
const MIN_SMOOTHNESS_WEIGHT: f32 = 0.02;
/// The distance in grey levels that corresponds to a factor of e in contrast.
const CONTRAST_WEIGHT: f32 = 8.0;
const ITERATION_COUNT: usize = 60;

/// A window of cells, with the scores that a classifier gave it.
pub struct ScoredWindow<'a> {
    /// The rows of cells that it covers.
    pub rows: Range<usize>,
    /// The columns of cells that it covers.
    pub columns: Range<usize>,
    /// Its weight in the data term.
    pub weight: f32,
    /// The log probability of each class, up to an additive constant.
    pub scores: &'a [f32],
}

/// Returns the brightness, two opponent colours and contrast of each cell of a grid over `image`.
pub fn compute_appearance_features(
    image: ImageView,
    [rows, columns]: [usize; 2],
) -> Vec<[f32; APPEARANCE_LENGTH]> {
    const SUBDIVISIONS: usize = 3;
    let subcells = cells::compute_colour_cells(
        image
            .resize(4 * SUBDIVISIONS * columns, 4 * SUBDIVISIONS * rows)
            .view(),
    );
    let mut features = vec![[0.0; APPEARANCE_LENGTH]; rows * columns];
    for (index, subcell) in subcells
        .values()
        .chunks_exact(subcells.shape()[2])
        .enumerate()
    {
        let (y, x) = (
            index / (SUBDIVISIONS * columns) / SUBDIVISIONS,
            index % (SUBDIVISIONS * columns) / SUBDIVISIONS,
        );
        // Channel 0 of a colour cell is half the brightness.
        let values = [
            2.0 * subcell[0],
            subcell[1],
            subcell[2],
            CONTRAST_WEIGHT * subcell[3].ln_1p(),
        ];
        for (sum, value) in features[y * columns + x].iter_mut().zip(values) {
            *sum += value / (SUBDIVISIONS * SUBDIVISIONS) as f32;
        }
    }
    features
}

/// Returns each cell's label and margin. `valid_fractions` is the fraction of each cell that has
/// data; a cell with none gets a margin of zero.
pub fn unmix_scores(
    windows: &[ScoredWindow],
    appearance: &[[f32; APPEARANCE_LENGTH]],
    valid_fractions: &[f32],
    shape: [usize; 2],
    class_count: usize,
) -> Result<LabelGrid> {
    let [rows, columns] = shape;
    let is_valid_window = |window: &ScoredWindow| {
        window.rows.end <= rows
            && window.columns.end <= columns
            && window.scores.len() == class_count
    };
    require!(
        [appearance.len(), valid_fractions.len()] == [rows * columns; 2]
            && (1..=256).contains(&class_count)
            && windows.iter().all(is_valid_window),
        "the windows or cell features do not match {shape:?} cells of 1 to 256 classes"
    );
    let build_edge = |from: usize, to: usize| {
        let squared_distance: f32 = appearance[from]
            .iter()
            .zip(appearance[to])
            .map(|(a, b)| (a - b).powi(2))
            .sum();
        (
            from,
            to,
            1.0 / (1.0 + squared_distance / APPEARANCE_SCALE.powi(2)) + MIN_SMOOTHNESS_WEIGHT,
        )
    };
    let horizontal_edges = (0..rows * columns)
        .filter(|cell| cell % columns > 0)
        .map(|cell| build_edge(cell - 1, cell));
    let vertical_edges = (columns..rows * columns).map(|cell| build_edge(cell - columns, cell));
    let problem = UnmixingProblem {
        windows,
        valid_fractions,
        columns,
        edges: horizontal_edges.chain(vertical_edges).collect(),
    };
    let mut scores = vec![0.0; rows * columns * class_count];
    for classes in veduta_kernels::matmul::split_range(0..class_count, LANES) {
        let solved = dispatch!(isa::get_level(), simd =>
            solve_conjugate_gradient(simd, &problem, classes.clone()));
        for (scores, lanes) in scores.chunks_exact_mut(class_count).zip(solved) {
            scores[classes.clone()].copy_from_slice(&lanes[..classes.len()]);
        }
    }
    for (scores, &valid_fraction) in scores.chunks_exact_mut(class_count).zip(valid_fractions) {
        let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
        scores
            .iter_mut()
            .for_each(|score| *score = (*score - max_score).exp());
        let normaliser = f32::from(valid_fraction > 0.0) / scores.iter().sum::<f32>();
        scores.iter_mut().for_each(|score| *score *= normaliser);
    }
    Ok(LabelGrid::from_probabilities(
        scores.chunks_exact(class_count),
        shape,
    ))
}

struct UnmixingProblem<'a> {
    windows: &'a [ScoredWindow<'a>],
    valid_fractions: &'a [f32],
    columns: usize,
    /// The indices of two adjacent cells, and their smoothness weight.
    edges: Vec<(usize, usize, f32)>,
}

type Field = Vec<[f32; LANES]>;

impl UnmixingProblem<'_> {
    /// Adds `amount` to the cells of `window`, in proportion to their valid fractions, which sum to
    /// `total`.
    #[inline(always)]
    fn scatter_window<S: Simd>(
        &self,
        window: &ScoredWindow,
        amount: f32x16<S>,
        total: f32,
        output: &mut Field,
    ) {
        let amount = amount * (window.weight / total.max(1e-6));
        for y in window.rows.clone() {
            for cell in
                y * self.columns + window.columns.start..y * self.columns + window.columns.end
            {
                amount
                    .mul_add(
                        self.valid_fractions[cell],
                        load_vector(amount.simd, &output[cell]),
                    )
                    .store_slice(&mut output[cell]);
            }
        }
    }

    /// Returns the valid-fraction-weighted sum of `field` over `window`, and the sum of those
    /// weights.
    #[inline(always)]
    fn sum_window<S: Simd>(
        &self,
        simd: S,
        window: &ScoredWindow,
        field: &Field,
    ) -> (f32x16<S>, f32) {
        let (mut sum, mut total) = (f32x16::splat(simd, 0.0), 0.0);
        for y in window.rows.clone() {
            for cell in
                y * self.columns + window.columns.start..y * self.columns + window.columns.end
            {
                sum = load_vector(simd, &field[cell]).mul_add(self.valid_fractions[cell], sum);
                total += self.valid_fractions[cell];
            }
        }
        (sum, total)
    }
}

#[inline(always)]
fn compute_lane_dots<S: Simd>(simd: S, left: &Field, right: &Field) -> f32x16<S> {
    let mut sum = f32x16::splat(simd, 1e-20);
    for (left, right) in left.iter().zip(right) {
        sum = load_vector(simd, left).mul_add(load_vector(simd, right), sum);
    }
    sum
}

/// Solves for up to sixteen `classes`, one per SIMD lane.
#[simd]
fn solve_conjugate_gradient<S: Simd>(
    simd: S,
    problem: &UnmixingProblem,
    classes: Range<usize>,
) -> Field {
    let mut solution = vec![[0.0; LANES]; problem.valid_fractions.len()];
    let (mut residual, mut product) = (solution.clone(), solution.clone());
    for window in problem.windows {
        let mut scores = [0.0; LANES];
        scores[..classes.len()].copy_from_slice(&window.scores[classes.clone()]);
        let (_, total) = problem.sum_window(simd, window, &solution);
        problem.scatter_window(window, load_vector(simd, &scores), total, &mut residual);
    }
    let (mut direction, mut squared_norm) = (
        residual.clone(),
        compute_lane_dots(simd, &residual, &residual),
    );
    for _ in 0..ITERATION_COUNT {
        product.fill([0.0; LANES]);
        for window in problem.windows {
            let (sum, total) = problem.sum_window(simd, window, &direction);
            problem.scatter_window(window, sum / total.max(1e-6), total, &mut product);
        }
        for &(from, to, weight) in &problem.edges {
            let flow =
                (load_vector(simd, &direction[to]) - load_vector(simd, &direction[from])) * weight;
            (load_vector(simd, &product[to]) + flow).store_slice(&mut product[to]);
            (load_vector(simd, &product[from]) - flow).store_slice(&mut product[from]);
        }
        // A converged lane takes no step, which would only amplify rounding errors.
        let step = squared_norm.simd_gt(1e-8).select(
            squared_norm / compute_lane_dots(simd, &direction, &product),
            f32x16::splat(simd, 0.0),
        );
        for cell in 0..solution.len() {
            load_vector(simd, &direction[cell])
                .mul_add(step, load_vector(simd, &solution[cell]))
                .store_slice(&mut solution[cell]);
            load_vector(simd, &product[cell])
                .mul_add(-step, load_vector(simd, &residual[cell]))
                .store_slice(&mut residual[cell]);
        }
        let previous_squared_norm = std::mem::replace(
            &mut squared_norm,
            compute_lane_dots(simd, &residual, &residual),
        );
        for (direction, residual) in direction.iter_mut().zip(&residual) {
            load_vector(simd, direction)
                .mul_add(
                    squared_norm / previous_squared_norm,
                    load_vector(simd, residual),
                )
                .store_slice(direction);
        }
    }
    solution
}
