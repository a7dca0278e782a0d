//! Ridge regression on one-hot labels, solved in the dual, with exact cross-validation.
//!
//! With targets y_ic = ±1 and a penalty λ_i for each row, class c's weights and bias minimise
//!
//! ```text
//! Σ_i (w·x_i + b − y_ic)²/λ_i + ‖w‖² + b²/κ.
//! ```
//!
//! Let A = XXᵀ + κ + diag(λ) and α = A⁻¹Y. Then w = Xᵀα and b = κΣα, so one factorisation solves
//! every class. A model fitted without the rows F gives them exactly the scores
//! Y_F − ((A⁻¹)_FF)⁻¹α_F (An, Liu and Venkatesh 2007), so the same factorisation also solves every
//! fold.
//!
//! The Gram matrix is quadratic in the row count. Above `max_exact_rows`, the same system is
//! solved by block Gauss–Seidel in linear time, with an additional model for each held-out fold.

use std::ops::Range;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;
use veduta_kernels::int8::add_lower_quantised_gram;
use veduta_kernels::matmul::{Matrix, add_lower_gram, matmul, split_range};
use veduta_kernels::{Monitor, require};

use crate::cholesky::InverseFactor;
use crate::{Result, Standardisation, VectorStore};

/// The number of columns read at a time. A power of two would cause cache-set conflicts.
const COLUMN_BLOCK_SIZE: usize = 4000;
/// κ times the row count: large enough to leave the bias nearly unregularised, and small enough for
/// f32 precision.
const BIAS_PRIOR_SCALE: f32 = 100.0;
/// Longer vectors use the int8 Gram matrix, since their quantisation errors average out.
const MAX_UNQUANTISED_LENGTH: usize = 8192;
const ROW_BLOCK_SIZE: usize = 512;
const MAX_EPOCHS: usize = 12;
/// Gauss–Seidel stops when the root-mean-square residual of an epoch is below this value.
const TOLERANCE: f64 = 0.02;
/// The maximum number of folds that the streaming solver holds out.
const MAX_STREAMING_FOLDS: usize = 5;
/// The streaming solver holds out fewer folds if folds × classes would exceed this value.
const MAX_STREAMING_SCORES: usize = 400;

/// The inputs of [`fit_ridge`]. Each slice has one element per row of the store.
#[derive(Clone, Copy)]
pub struct RidgeProblem<'a> {
    /// The number of classes.
    pub class_count: usize,
    /// Class indices.
    pub labels: &'a [usize],
    /// λ, the inverse of each row's sample weight.
    pub penalties: &'a [f32],
    /// Fold indices. Rows of one fold are held out together; a row with `None` trains only the
    /// final model.
    pub folds: &'a [Option<usize>],
    /// Whether the encoders of supervised blocks were fitted with the row's label. The held-out
    /// scores of such a row exclude those blocks.
    pub is_mined: &'a [bool],
    /// The maximum row count for the exact solver.
    pub max_exact_rows: usize,
    /// Seeds the row order of the streaming solver.
    pub seed: u64,
}

/// A fitted head.
pub struct RidgeFit {
    /// Shape (classes, features), for standardised vectors.
    pub weights: Vec<f32>,
    /// Shape (classes,).
    pub biases: Vec<f32>,
    /// Shape (rows, classes): each row's scores from a model fitted without its fold, or NaN if
    /// there is no such model.
    pub held_out_scores: Vec<f32>,
}

/// Fits the head to the standardised vectors of a store.
pub fn fit_ridge(
    store: &VectorStore,
    problem: RidgeProblem,
    monitor: &Monitor,
) -> Result<RidgeFit> {
    let RidgeProblem {
        class_count: classes,
        labels,
        penalties,
        folds,
        is_mined: mined,
        ..
    } = problem;
    let row_count = store.row_count();
    require!(
        row_count > 0
            && [labels.len(), penalties.len(), folds.len(), mined.len()] == [row_count; 4],
        "each of the {row_count} vectors needs a label, a penalty and a fold"
    );
    require!(
        classes <= 1 << 16
            && labels.iter().all(|&label| label < classes)
            && penalties.iter().all(|&penalty| penalty > 0.0),
        "labels must be below the class count {classes} (at most 65,536), and penalties must be \
         positive"
    );
    let standardisation = store.compute_standardisation();
    let solver = Solver {
        store,
        problem,
        standardisation,
        monitor,
        kappa: (BIAS_PRIOR_SCALE / row_count as f32).min(1.0),
    };
    if row_count <= problem.max_exact_rows {
        solver.fit_exact()
    } else {
        solver.fit_streaming()
    }
}

struct Solver<'a> {
    store: &'a VectorStore,
    problem: RidgeProblem<'a>,
    standardisation: Standardisation,
    monitor: &'a Monitor,
    kappa: f32,
}

/// The dual variables α of a subset of rows, and the factorisation of its matrix A.
struct DualSolution {
    factor: InverseFactor,
    values: Vec<f32>,
}

impl Solver<'_> {
    fn fit_exact(&self) -> Result<RidgeFit> {
        let RidgeProblem {
            class_count: classes,
            folds,
            is_mined: mined,
            ..
        } = self.problem;
        let (row_count, row_length) = (self.store.row_count(), self.store.row_length());
        let (all_rows, mut gram): (Vec<_>, _) =
            ((0..row_count).collect(), vec![0.0; row_count * row_count]);
        let validation_rows: Vec<_> = (0..row_count).filter(|&row| folds[row].is_some()).collect();
        let mut held_out = vec![f32::NAN; row_count * classes];
        self.monitor.set_total_steps(row_length + row_length / 8);

        let has_unsupervised_blocks = self.add_gram(&all_rows, false, &mut gram)?;
        if has_unsupervised_blocks && mined.contains(&true) {
            let duals = self.solve_dual(&gram, &validation_rows)?;
            self.cross_validate(&duals, &validation_rows, |row| mined[row], &mut held_out)?;
        }
        self.add_gram(&all_rows, true, &mut gram)?;
        let mut duals = self.solve_dual(&gram, &validation_rows)?;
        self.cross_validate(&duals, &validation_rows, |row| !mined[row], &mut held_out)?;
        if validation_rows.len() < row_count {
            duals = self.solve_dual(&gram, &all_rows)?;
        }

        let (duals, mut column_block) = (Matrix::from_rows(&duals.values, classes), vec![]);
        let mut weights = vec![0.0; classes * row_length];
        for columns in split_range(0..row_length, COLUMN_BLOCK_SIZE) {
            self.store.read_rows(
                &all_rows,
                columns.clone(),
                &self.standardisation,
                &mut column_block,
            )?;
            let weight_blocks = matmul(
                duals.transpose(),
                Matrix::from_rows(&column_block, columns.len()),
            )?;
            for (weights, weight_block) in weights
                .chunks_exact_mut(row_length)
                .zip(weight_blocks.chunks_exact(columns.len()))
            {
                weights[columns.clone()].copy_from_slice(weight_block);
            }
            self.monitor.advance(columns.len().div_ceil(8))?;
        }
        let compute_bias =
            |class| self.kappa * (0..row_count).map(|row| duals.get(row, class)).sum::<f32>();
        Ok(RidgeFit {
            weights,
            biases: (0..classes).map(compute_bias).collect(),
            held_out_scores: held_out,
        })
    }

    /// Adds to `gram` the products of the blocks whose flag equals `supervised`. Returns whether
    /// there are any such blocks.
    fn add_gram(&self, rows: &[usize], supervised: bool, gram: &mut [f32]) -> Result<bool> {
        let blocks = self
            .store
            .block_ranges()
            .filter(|(_, block)| block.supervised == supervised);
        let column_ranges: Vec<Range<usize>> = blocks
            .flat_map(|(range, _)| split_range(range, COLUMN_BLOCK_SIZE))
            .collect();
        let mut column_block = vec![];
        for columns in &column_ranges {
            self.store.read_rows(
                rows,
                columns.clone(),
                &self.standardisation,
                &mut column_block,
            )?;
            self.add_products(&column_block, columns.len(), gram);
            self.monitor.advance(columns.len())?;
        }
        Ok(!column_ranges.is_empty())
    }

    fn add_products(&self, rows: &[f32], row_length: usize, gram: &mut [f32]) {
        if self.store.row_length() > MAX_UNQUANTISED_LENGTH {
            add_lower_quantised_gram(rows, row_length, gram);
        } else {
            add_lower_gram(Matrix::from_rows(rows, row_length), gram);
        }
    }

    fn get_target(&self, row: usize, class: usize) -> f32 {
        if self.problem.labels[row] == class {
            1.0
        } else {
            -1.0
        }
    }

    /// Factorises A restricted to the ascending `indices` of `gram`, with λ from `get_penalty`.
    fn factorise_system(
        &self,
        gram: &[f32],
        indices: &[usize],
        get_penalty: impl Fn(usize) -> f32,
    ) -> Result<InverseFactor> {
        let (stride, size) = (gram.len().isqrt(), indices.len());
        let mut system = vec![0.0; size * size];
        for (position, &index) in indices.iter().enumerate() {
            let row = &mut system[position * size..][..=position];
            for (value, &other_index) in row.iter_mut().zip(indices) {
                *value = gram[index * stride + other_index] + self.kappa;
            }
            row[position] += get_penalty(index);
        }
        Ok(InverseFactor::new(
            Matrix::from_rows(&system, size),
            self.monitor,
        )?)
    }

    fn solve_dual(&self, gram: &[f32], rows: &[usize]) -> Result<DualSolution> {
        let classes = self.problem.class_count;
        let factor = self.factorise_system(gram, rows, |row| self.problem.penalties[row])?;
        let targets: Vec<_> = rows
            .iter()
            .flat_map(|&row| (0..classes).map(move |class| self.get_target(row, class)))
            .collect();
        let values = if rows.is_empty() {
            vec![]
        } else {
            factor.solve(Matrix::from_rows(&targets, classes))?
        };
        Ok(DualSolution { factor, values })
    }

    /// Writes to `held_out` the scores of those `rows` for which `is_requested` is true.
    fn cross_validate(
        &self,
        duals: &DualSolution,
        rows: &[usize],
        is_requested: impl Fn(usize) -> bool,
        held_out: &mut [f32],
    ) -> Result<()> {
        let (classes, get_fold) = (self.problem.class_count, |&index: &usize| {
            self.problem.folds[rows[index]]
        });
        let mut indices: Vec<_> = (0..rows.len()).collect();
        indices.sort_by_key(get_fold);
        for fold in indices.chunk_by(|left, right| get_fold(left) == get_fold(right)) {
            if fold.len() == rows.len() || !fold.iter().any(|&index| is_requested(rows[index])) {
                continue;
            }
            let fold_duals: Vec<_> = fold
                .iter()
                .map(|&index| &duals.values[index * classes..][..classes])
                .collect();
            let inverse_submatrix = duals.factor.compute_inverse_submatrix(fold);
            let residuals = InverseFactor::new(
                Matrix::from_rows(&inverse_submatrix, fold.len()),
                self.monitor,
            )?
            .solve(Matrix::from_rows(&fold_duals.concat(), classes))?;
            for (&index, residuals) in fold.iter().zip(residuals.chunks_exact(classes)) {
                let row = rows[index];
                for class in (0..classes).filter(|_| is_requested(row)) {
                    held_out[row * classes + class] =
                        self.get_target(row, class) - residuals[class];
                }
            }
        }
        Ok(())
    }

    /// Merges the folds for the streaming solver. Returns each row's merged fold, and the number of
    /// merged folds to hold out.
    fn merge_streaming_folds(&self) -> (Vec<Option<usize>>, usize) {
        let RidgeProblem {
            class_count: classes,
            folds,
            is_mined: mined,
            ..
        } = self.problem;
        let mut eligible_folds: Vec<_> = folds
            .iter()
            .zip(mined)
            .filter_map(|(fold, mined)| fold.filter(|_| !mined))
            .collect();
        eligible_folds.sort_unstable();
        eligible_folds.dedup();
        let merge_fold = |fold: &Option<usize>| {
            Some(eligible_folds.binary_search(&(*fold)?).ok()? % MAX_STREAMING_FOLDS)
        };
        let has_multiple_folds = folds.iter().flatten().min() != folds.iter().flatten().max();
        let held_out_fold_count = (MAX_STREAMING_SCORES / classes).clamp(1, MAX_STREAMING_FOLDS);
        (
            folds.iter().map(merge_fold).collect(),
            if has_multiple_folds {
                held_out_fold_count.min(eligible_folds.len())
            } else {
                0
            },
        )
    }

    fn fit_streaming(&self) -> Result<RidgeFit> {
        let RidgeProblem {
            class_count: classes,
            penalties,
            ..
        } = self.problem;
        let (row_count, row_length) = (self.store.row_count(), self.store.row_length());
        let (folds, held_out_fold_count) = self.merge_streaming_folds();
        // Model 0 is the final model, and model 1 + f excludes fold f.
        let is_training_row = |row: usize, model: usize| {
            model == 0 || (self.problem.folds[row].is_some() && folds[row] != Some(model - 1))
        };
        let output_count = (1 + held_out_fold_count) * classes;
        let mut weights = vec![0.0; output_count * row_length];
        let mut biases = vec![0.0; output_count];
        let (mut duals, mut block) = (vec![0.0; row_count * output_count], vec![]);
        let (mut order, mut rng): (Vec<_>, _) = (
            (0..row_count).collect(),
            Pcg64::seed_from_u64(self.problem.seed),
        );
        let compute_scores = |block: &[f32], weights: &[f32]| {
            matmul(
                Matrix::from_rows(block, row_length),
                Matrix::from_rows(weights, row_length).transpose(),
            )
        };
        self.monitor.set_total_steps(MAX_EPOCHS * row_count);
        for _ in 0..MAX_EPOCHS {
            // Reshuffled blocks converge many times faster than fixed ones.
            order.shuffle(&mut rng);
            let mut squared_residuals = 0.0;
            for rows in order.chunks(row_count.div_ceil(row_count.div_ceil(ROW_BLOCK_SIZE))) {
                self.store
                    .read_rows(rows, 0..row_length, &self.standardisation, &mut block)?;
                let scores = compute_scores(&block, &weights)?;
                let mut gram = vec![0.0; rows.len() * rows.len()];
                self.add_products(&block, row_length, &mut gram);
                let mut dual_updates = vec![0.0; rows.len() * output_count];
                for model in 0..=held_out_fold_count {
                    let indices: Vec<_> = (0..rows.len())
                        .filter(|&index| is_training_row(rows[index], model))
                        .collect();
                    let entries = indices
                        .iter()
                        .flat_map(|&index| (0..classes).map(move |class| (index, class)));
                    let compute_residual = |(index, class): (usize, usize)| {
                        let (row, column) = (rows[index], model * classes + class);
                        let prediction = scores[index * output_count + column] + biases[column];
                        self.get_target(row, class)
                            - prediction
                            - penalties[row] * duals[row * output_count + column]
                    };
                    let residuals: Vec<_> = entries.clone().map(compute_residual).collect();
                    if indices.is_empty() {
                        continue;
                    } else if model == 0 {
                        squared_residuals += residuals
                            .iter()
                            .map(|&value| f64::from(value).powi(2))
                            .sum::<f64>();
                    }
                    let factor =
                        self.factorise_system(&gram, &indices, |index| penalties[rows[index]])?;
                    for ((index, class), update) in
                        entries.zip(factor.solve(Matrix::from_rows(&residuals, classes))?)
                    {
                        let column = model * classes + class;
                        dual_updates[index * output_count + column] = update;
                        duals[rows[index] * output_count + column] += update;
                        biases[column] += self.kappa * update;
                    }
                }
                let weight_updates = matmul(
                    Matrix::from_rows(&dual_updates, output_count).transpose(),
                    Matrix::from_rows(&block, row_length),
                )?;
                weights
                    .iter_mut()
                    .zip(weight_updates)
                    .for_each(|(weight, update)| *weight += update);
                self.monitor.advance(rows.len())?;
            }
            if squared_residuals < TOLERANCE.powi(2) * (row_count * classes) as f64 {
                break;
            }
        }

        let mut held_out = vec![f32::NAN; row_count * classes];
        for fold in 0..held_out_fold_count {
            let validation_rows: Vec<_> = (0..row_count)
                .filter(|&row| folds[row] == Some(fold) && !self.problem.is_mined[row])
                .collect();
            let first_output = (1 + fold) * classes;
            for rows in validation_rows.chunks(ROW_BLOCK_SIZE) {
                self.store
                    .read_rows(rows, 0..row_length, &self.standardisation, &mut block)?;
                let scores = compute_scores(
                    &block,
                    &weights[first_output * row_length..][..classes * row_length],
                )?;
                for (index, score) in scores.into_iter().enumerate() {
                    let (row, class) = (rows[index / classes], index % classes);
                    held_out[row * classes + class] = score + biases[first_output + class];
                }
                self.monitor.check_cancelled()?;
            }
        }
        weights.truncate(classes * row_length);
        biases.truncate(classes);
        Ok(RidgeFit {
            weights,
            biases,
            held_out_scores: held_out,
        })
    }
}
