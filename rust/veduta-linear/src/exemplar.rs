//! The exemplar SVM (Malisiewicz, Gupta and Efros 2011), with hard-negative mining.
//!
//! With ℓ(z) = max(0, 1 − z) and an unregularised bias, it minimises
//!
//! ½‖w‖² + C₊·Σ_positives ℓ(w·x + b) + C₋·Σ_negatives ℓ(−w·x − b).
//!
//! A small working set is solved exactly. Then all negatives are scanned, and the hardest margin
//! violators replace the working set's non-support vectors. Mining ends when no violator remains,
//! so the result is the optimum over all negatives.
//!
//! SMO bounds only each row's violation of the optimality conditions, in units of the margin. Three
//! further steps make that a bound on the result:
//!
//! - A bias error δ costs up to δ·ΣC₊, which far exceeds the objective if C₊ ≫ C₋. So b is chosen
//!   last, to minimise the objective exactly for the final w.
//! - The violations of many support vectors add up. So the tolerance is tightened until the duality
//!   gap is at most tolerance · (objective + C₊), as far as f32 rounding allows.
//! - A score error ε allows an error of about ε/r in w, for rows within a distance r of each other.
//!   So for r < 1, the tolerance is multiplied by r.
//!
//! The dual variables sum to zero, so translating the rows changes only b. Rows are centred on the
//! first positive, which keeps their f32 products accurate however far they are from the origin.

use fearless_simd::dispatch;
use rayon::prelude::*;
use veduta_kernels::math::{add_scaled, dot};
use veduta_kernels::matmul::{Matrix, compute_gram};
use veduta_kernels::{Monitor, Result, isa, require};

use crate::smo::{DualVariable, optimise_duals};

const MIN_ROWS_PER_ROUND: usize = 96;
const MAX_WORKING_SET_SIZE: usize = 20_000;
/// After this many rounds the working set only grows, which guarantees termination.
const MAX_SHRINKING_ROUNDS: usize = 20;
/// The maximum tolerance that f32 rounding may impose, in units of the margin.
const MAX_ROUNDING_TOLERANCE: f32 = 0.2;
/// The tolerance is divided by 10 at most this many times. A duality gap that remains after that is
/// f32 rounding error.
const MAX_REFINEMENTS: i32 = 3;

/// The costs of margin violations, and the tolerance on the optimality conditions.
#[derive(Clone, Copy)]
pub struct ExemplarSettings {
    /// C₊.
    pub positive_cost: f64,
    /// C₋.
    pub negative_cost: f64,
    /// The maximum accepted violation, in units of the margin, and the maximum duality gap relative
    /// to the objective plus C₊.
    pub tolerance: f64,
}

/// A fitted detector.
pub struct ExemplarModel {
    /// w.
    pub weights: Vec<f32>,
    /// b.
    pub bias: f32,
}

/// A row of the working set. `negative_index` is `None` for a positive.
struct WorkingRow<'a> {
    values: &'a [f32],
    negative_index: Option<usize>,
    dual: DualVariable,
}

/// Fits one detector. If `monitor` is cancelled, returns the current unconverged model.
pub fn fit_exemplar(
    positives: &[&[f32]],
    negatives: &[&[f32]],
    settings: ExemplarSettings,
    monitor: &Monitor,
) -> Result<ExemplarModel> {
    require!(
        !positives.is_empty() && !negatives.is_empty(),
        "an exemplar SVM needs a positive and a negative"
    );
    let row_length = positives[0].len();
    require!(
        row_length > 0
            && positives
                .iter()
                .chain(negatives)
                .all(|row| row.len() == row_length),
        "rows differ in length or are empty; the first has {row_length} values"
    );
    require!(
        [
            settings.positive_cost,
            settings.negative_cost,
            settings.tolerance
        ]
        .iter()
        .all(|value| value.is_finite() && *value > 0.0),
        "costs and tolerance must be positive"
    );
    let build_positive_row = |&values| WorkingRow {
        values,
        negative_index: None,
        dual: DualVariable::with_bounds(0.0, settings.positive_cost),
    };
    let mut working_set: Vec<WorkingRow> = positives.iter().map(build_positive_row).collect();
    let (origin, requested_tolerance) = (positives[0], settings.tolerance as f32);
    let (mut tolerance, mut refinement_count) = (requested_tolerance, 0);
    let mut model = initialise_model(origin, negatives);
    for round in 0.. {
        let negative_scores = compute_scores(negatives, &model.weights)?;
        if monitor.is_cancelled() {
            break;
        }
        let violators = find_hard_negatives(&negative_scores, model.bias, &working_set, tolerance);
        if violators.is_empty() {
            let loss = HingeLoss {
                positive_scores: &compute_scores(positives, &model.weights)?,
                negative_scores: &negative_scores,
                settings,
            };
            model.bias = loss.find_optimal_bias(model.bias);
            if refinement_count == MAX_REFINEMENTS || is_gap_closed(&model, &loss, &working_set) {
                break;
            }
            refinement_count += 1;
        } else if round < MAX_SHRINKING_ROUNDS {
            working_set.retain(|entry| entry.negative_index.is_none() || entry.dual.value != 0.0);
        }
        let new_indices = violators
            .into_iter()
            .take(MIN_ROWS_PER_ROUND.max(working_set.len()));
        working_set.extend(new_indices.map(|index| WorkingRow {
            values: negatives[index],
            negative_index: Some(index),
            dual: DualVariable::with_bounds(-settings.negative_cost, 0.0),
        }));
        require!(
            working_set.len() <= MAX_WORKING_SET_SIZE,
            "there are more than {MAX_WORKING_SET_SIZE} positives and hard negatives: use an \
             ordinary linear SVM"
        );
        let target_tolerance = requested_tolerance / 10f32.powi(refinement_count);
        (model, tolerance) =
            solve_working_set(&mut working_set, origin, target_tolerance, monitor)?;
        require!(
            tolerance <= requested_tolerance.max(MAX_ROUNDING_TOLERANCE),
            "the classes overlap, and their values are too large for these costs in float32: \
             scale the rows down"
        );
    }
    Ok(model)
}

/// The loss term of the objective as a function of b, given the scores w·x of all rows.
struct HingeLoss<'a> {
    positive_scores: &'a [f32],
    negative_scores: &'a [f32],
    settings: ExemplarSettings,
}

impl HingeLoss<'_> {
    fn compute_loss(&self, bias: f32) -> f64 {
        let sum_hinges = |scores: &[f32], label: f64| -> f64 {
            let margins = scores
                .iter()
                .map(|&score| label * (f64::from(score) + f64::from(bias)));
            margins.map(|margin| (1.0 - margin).max(0.0)).sum()
        };
        self.settings.positive_cost * sum_hinges(self.positive_scores, 1.0)
            + self.settings.negative_cost * sum_hinges(self.negative_scores, -1.0)
    }

    /// Returns the minimiser of the loss that is nearest to `initial_bias`.
    ///
    /// The loss is convex and piecewise linear. Its slope starts at −ΣC₊, and increases by a row's
    /// cost at the bias that puts the row on its margin.
    fn find_optimal_bias(&self, initial_bias: f32) -> f32 {
        let ExemplarSettings {
            positive_cost,
            negative_cost,
            ..
        } = self.settings;
        let positives = self
            .positive_scores
            .iter()
            .map(|score| (1.0 - score, positive_cost));
        let negatives = self
            .negative_scores
            .iter()
            .map(|score| (-1.0 - score, negative_cost));
        let mut breakpoints: Vec<_> = positives.collect();
        // The slope is not negative after the last positive's breakpoint, so the result cannot
        // exceed `max_bias`. That excludes most negatives from the sort.
        let max_bias = breakpoints
            .iter()
            .fold(initial_bias, |max, &(bias, _)| max.max(bias));
        breakpoints.extend(negatives.filter(|&(bias, _)| bias <= max_bias));
        breakpoints.sort_unstable_by(|left, right| left.0.total_cmp(&right.0));

        let mut slope = -positive_cost * self.positive_scores.len() as f64;
        // Rounding in the sum of the costs must not hide an interval of zero slope.
        let epsilon = 1e-6 * positive_cost.min(negative_cost);
        let mut optimal_bias = initial_bias;
        for (bias, cost) in breakpoints {
            if slope < -epsilon {
                optimal_bias = optimal_bias.max(bias);
            }
            slope += cost;
            if slope > epsilon {
                return optimal_bias.min(bias);
            }
        }
        optimal_bias
    }
}

/// Returns whether the primal objective exceeds the dual one, Σ|β| − ½‖w‖², by at most
/// tolerance · (primal objective + C₊).
fn is_gap_closed(model: &ExemplarModel, loss: &HingeLoss, working_set: &[WorkingRow]) -> bool {
    let squared_norm: f64 = model.weights.iter().map(|&w| f64::from(w).powi(2)).sum();
    let dual_sum: f64 = working_set.iter().map(|entry| entry.dual.value.abs()).sum();
    let primal = squared_norm / 2.0 + loss.compute_loss(model.bias);
    let dual = dual_sum - squared_norm / 2.0;
    primal - dual <= loss.settings.tolerance * (primal + loss.settings.positive_cost)
}

/// Returns a model whose weights are `positive` minus the mean of up to 32 negatives. Its infinite
/// bias makes every negative a margin violator.
fn initialise_model(positive: &[f32], negatives: &[&[f32]]) -> ExemplarModel {
    let sample = negatives.iter().step_by(negatives.len().div_ceil(32));
    let (mut weights, factor) = (positive.to_vec(), -1.0 / sample.len() as f32);
    for row in sample {
        dispatch!(isa::get_level(), simd => add_scaled(simd, &mut weights, factor, row));
    }
    let bias = f32::INFINITY;
    ExemplarModel { weights, bias }
}

/// Returns w·x for each of `rows`.
fn compute_scores(rows: &[&[f32]], weights: &[f32]) -> Result<Vec<f32>> {
    let scores: Vec<f32> = rows
        .par_iter()
        .map(|row| dispatch!(isa::get_level(), simd => dot(simd, row, weights)))
        .collect();
    validate_products(&scores)?;
    Ok(scores)
}

/// Returns the indices of the highest-scoring margin violators outside `working_set`, in descending
/// order of `negative_scores`.
fn find_hard_negatives(
    negative_scores: &[f32],
    bias: f32,
    working_set: &[WorkingRow],
    tolerance: f32,
) -> Vec<usize> {
    let mut scores = negative_scores.to_vec();
    for index in working_set.iter().filter_map(|entry| entry.negative_index) {
        scores[index] = f32::NAN;
    }
    let mut violators: Vec<usize> = (0..scores.len())
        .filter(|&index| scores[index] + bias > tolerance - 1.0)
        .collect();
    let compare_scores = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
    let max_count = MIN_ROWS_PER_ROUND.max(working_set.len());
    if violators.len() > max_count {
        violators.select_nth_unstable_by(max_count, compare_scores);
        violators.truncate(max_count);
    }
    violators.sort_unstable_by(compare_scores);
    violators
}

/// Returns the optimum over `working_set` alone, and the tolerance that it achieves.
fn solve_working_set(
    working_set: &mut [WorkingRow],
    origin: &[f32],
    tolerance: f32,
    monitor: &Monitor,
) -> Result<(ExemplarModel, f32)> {
    let mut rows = Vec::with_capacity(working_set.len() * origin.len());
    for entry in working_set.iter() {
        rows.extend(
            entry
                .values
                .iter()
                .zip(origin)
                .map(|(x, centre)| x - centre),
        );
    }
    let kernel = compute_gram(Matrix::from_rows(&rows, origin.len()));
    let diagonal: Vec<f32> = kernel
        .iter()
        .step_by(working_set.len() + 1)
        .copied()
        .collect();
    validate_products(&diagonal)?;
    let radius = diagonal.iter().copied().fold(0.0, f32::max).sqrt();
    let tolerance = tolerance * radius.min(1.0);
    let mut duals: Vec<DualVariable> = working_set.iter().map(|entry| entry.dual).collect();
    let (bias, tolerance) = dispatch!(isa::get_level(), simd => {
        optimise_duals(simd, &mut duals, &kernel, &diagonal, tolerance, monitor)
    });
    let mut weights = vec![0.0; origin.len()];
    for ((entry, dual), row) in working_set
        .iter_mut()
        .zip(duals)
        .zip(rows.chunks(origin.len()))
    {
        entry.dual = dual;
        dispatch!(isa::get_level(), simd => add_scaled(simd, &mut weights, dual.value as f32, row));
    }
    let products = weights.iter().zip(origin);
    let origin_score: f64 = products.map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
    let bias = (f64::from(bias) - origin_score) as f32;
    Ok((ExemplarModel { weights, bias }, tolerance))
}

fn validate_products(products: &[f32]) -> Result<()> {
    require!(
        products.iter().all(|value| value.abs() < f32::MAX / 4.0),
        "the rows contain NaN, or values too large to multiply in float32"
    );
    Ok(())
}
