//! Variational EM for the occluded background model (Perina, Cristani and Murino 2010), and for
//! plain Gaussians as its special case.
//!
//! The expectation step (`occluded.rs`) gives each histogram h_t its posteriors q_tb and masks
//! m_tbi. The maximisation step is then, for prototype b, the foreground class n and bin i:
//!
//! ```text
//! π_b   = Σ_t q_tb / T
//! α_bi  = Σ_t q_tb·m_tbi / Σ_t q_tb
//! μ_bi  = Σ_t q_tb·m_tbi·h_ti / Σ_t q_tb·m_tbi
//! ψ_bi² = Σ_t q_tb·m_tbi·(h_ti − μ_bi)² / Σ_t q_tb·m_tbi
//! μ_ni  = Σ_t Σ_b q_tb·(1 − m_tbi)·h_ti / Σ_t Σ_b q_tb·(1 − m_tbi)
//! ψ_ni² = Σ_t Σ_b q_tb·(1 − m_tbi)·(h_ti − μ_ni)² / Σ_t Σ_b q_tb·(1 − m_tbi)
//! ```
//!
//! The paper's inverse-gamma prior on ψ_n is replaced by a clamp to between 60% and 100% of the
//! data range. Each clamp gives the optimum within fixed bounds, so the free energy −Σ_t ln p(h_t)
//! never increases.

use rand::SeedableRng;
use rand_pcg::Pcg64;
use veduta_kernels::math::find_first_argmax;
use veduta_kernels::{Monitor, Result, require};

use crate::initialisation::{DataMatrix, MedianClusters};
use crate::{Gaussians, Mixture, Moments, OccludedBackground, Occlusion, Statistics};

/// The bounds on ψ_n, as fractions of the data range. They keep the foreground class too broad to
/// explain a salient bin.
const FOREGROUND_DEVIATION_BOUNDS: (f32, f32) = (0.6, 1.0);
/// The bounds on α. At 0 or 1, a bin's mask could never change again.
const PECULIARITY_BOUNDS: (f32, f32) = (1e-3, 1.0 - 1e-3);
const INITIAL_PECULIARITY: f32 = 0.9;
/// A parameter with no more posterior weight than this keeps its current value.
const MIN_POSTERIOR_WEIGHT: f64 = 1e-6;
/// Keeps ln π finite for a component with no assigned rows.
const MIN_MIXING_WEIGHT: f32 = 1e-12;
/// Enough iterations to identify redundant prototypes in robust initialisation.
const PRUNING_ITERATIONS: usize = 4;
/// A fixed count, since running a vocabulary to convergence does not improve it.
const VOCABULARY_ITERATIONS: usize = 12;
/// The floor on a vocabulary's deviations, as a fraction of the data's RMS deviation.
const VOCABULARY_DEVIATION_FLOOR: f32 = 0.1;

/// The method that chooses the initial prototypes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Initialisation {
    /// Rows chosen by k-means++.
    KMeansPlusPlus,
    /// Fits twice as many median clusters as prototypes, and retains the half that contributes most
    /// to the likelihood. Heavy occlusion seldom leads this method to a poor local optimum.
    Robust,
}

/// The hyperparameters of [`fit_background`].
#[derive(Clone, Copy, Debug)]
pub struct BackgroundSettings {
    /// B: the number of prototypes.
    pub prototype_count: usize,
    /// The maximum number of iterations per run.
    pub max_iter: usize,
    /// A run has converged when its free energy changes by less than this per row.
    pub tol: f64,
    /// The number of runs. The run with the lowest free energy is returned.
    pub n_init: usize,
    /// The floor on ψ_b.
    pub min_deviation: f32,
    /// If false, the model is a plain mixture of diagonal Gaussians.
    pub use_masks: bool,
    /// The initialisation of each run.
    pub initialisation: Initialisation,
    /// The random seed, which determines the result.
    pub seed: u64,
}

/// The result of EM.
#[derive(Clone, Debug)]
pub struct BackgroundFit {
    /// The fitted parameters.
    pub mixture: Mixture,
    /// The free energy at initialisation, and after each iteration.
    pub free_energy: Vec<f64>,
    /// Whether the run converged within `max_iter` iterations.
    pub converged: bool,
}

impl BackgroundFit {
    fn final_free_energy(&self) -> f64 {
        self.free_energy[self.free_energy.len() - 1]
    }
}

/// Fits the occluded background model to `histograms`, of shape (rows, `bin_count`).
pub fn fit_background(
    histograms: &[f32],
    bin_count: usize,
    settings: &BackgroundSettings,
    monitor: &Monitor,
) -> Result<BackgroundFit> {
    let rows = DataMatrix::new(histograms, bin_count)?;
    require!(
        (1..=rows.row_count()).contains(&settings.prototype_count),
        "{} rows cannot fit {} prototypes: provide more rows or request fewer prototypes",
        rows.row_count(),
        settings.prototype_count
    );
    require!(
        settings.n_init > 0,
        "n_init is 0; EM needs at least one run"
    );
    monitor.set_total_steps(settings.n_init.saturating_mul(settings.max_iter));
    let problem = EmProblem::new(rows, settings)?;
    let mut rng = Pcg64::seed_from_u64(settings.seed);
    let mut run_once = || problem.run_em(problem.initialise_mixture(&mut rng)?, monitor);
    let mut best = run_once()?;
    for _ in 1..settings.n_init {
        best = std::cmp::min_by(best, run_once()?, |left, right| {
            left.final_free_energy()
                .total_cmp(&right.final_free_energy())
        });
    }
    Ok(best)
}

/// Runs EM once, starting from `initial_mixture`.
pub fn refine_background(
    histograms: &[f32],
    initial_mixture: Mixture,
    settings: &BackgroundSettings,
    monitor: &Monitor,
) -> Result<BackgroundFit> {
    monitor.set_total_steps(settings.max_iter);
    EmProblem::new(
        DataMatrix::new(histograms, initial_mixture.validate()?)?,
        settings,
    )?
    .run_em(initial_mixture, monitor)
}

/// Fits `component_count` mirror-symmetric [`Gaussians`] to `descriptors`, of shape (rows,
/// `dimension`), whose last `odd_length` columns are odd.
pub fn fit_vocabulary(
    descriptors: &[f32],
    dimension: usize,
    odd_length: usize,
    component_count: usize,
    seed: u64,
    monitor: &Monitor,
) -> Result<Mixture> {
    require!(
        (1..=1 << 16).contains(&component_count),
        "a vocabulary has 1 to 65,536 Gaussians, not {component_count}"
    );
    monitor.set_total_steps(VOCABULARY_ITERATIONS);
    let rows = DataMatrix::new(descriptors, dimension)?;
    let rms_deviation = rows.compute_rms_deviation().max(1e-3);
    let means = rows.select_k_means_plus_plus(component_count, &mut Pcg64::seed_from_u64(seed));
    let limits = DeviationLimits {
        min_deviation: VOCABULARY_DEVIATION_FLOOR * rms_deviation,
        data_range: 0.0,
    };
    let mut mixture = build_uniform_mixture(means, dimension, rms_deviation / 2.0);
    for _ in 0..VOCABULARY_ITERATIONS {
        let mut statistics =
            Gaussians::new(&mixture, odd_length)?.compute_statistics(descriptors)?;
        // One pseudo-observation per component keeps an empty component at its current parameters.
        statistics.counts.iter_mut().for_each(|count| *count += 1.0);
        for (moments, &deviation) in statistics.components.iter_mut().zip(&mixture.deviations) {
            moments.weight += 1.0;
            moments.second += f64::from(deviation).powi(2);
        }
        mixture = run_maximisation_step(&mixture, &statistics, limits);
        monitor.advance(1)?;
    }
    Ok(mixture)
}

#[derive(Clone, Copy)]
struct DeviationLimits {
    min_deviation: f32,
    /// The maximum minus the minimum of the data.
    data_range: f32,
}

/// Returns the parameters that maximise the expected log-likelihood, given `statistics` about the
/// means of `current`.
fn run_maximisation_step(
    current: &Mixture,
    statistics: &Statistics,
    limits: DeviationLimits,
) -> Mixture {
    let row_count: f64 = statistics.counts.iter().sum();
    let compute_mixing_weight = |count: &f64| ((count / row_count) as f32).max(MIN_MIXING_WEIGHT);
    let (means, deviations) = update_gaussians(
        &statistics.components,
        (&current.means, &current.deviations),
        (limits.min_deviation, f32::MAX),
    );
    let occlusion = current.occlusion.as_ref().map(|current| {
        let (min_fraction, max_fraction) = FOREGROUND_DEVIATION_BOUNDS;
        let (means, deviations) = update_gaussians(
            &statistics.foreground,
            (&current.means, &current.deviations),
            (
                min_fraction * limits.data_range,
                max_fraction * limits.data_range,
            ),
        );
        let mut peculiarity = current.peculiarity.clone();
        for (index, (alpha, salient)) in peculiarity
            .iter_mut()
            .zip(&statistics.components)
            .enumerate()
        {
            let count = statistics.counts[index / means.len()];
            if count > MIN_POSTERIOR_WEIGHT {
                *alpha = ((salient.weight / count) as f32)
                    .clamp(PECULIARITY_BOUNDS.0, PECULIARITY_BOUNDS.1);
            }
        }
        Occlusion {
            peculiarity,
            means,
            deviations,
        }
    });
    Mixture {
        weights: statistics
            .counts
            .iter()
            .map(compute_mixing_weight)
            .collect(),
        means,
        deviations,
        occlusion,
    }
}

/// Returns each bin's μ = Σwh / Σw and ψ = √(Σw(h − μ)² / Σw), from its moments about the current
/// mean.
fn update_gaussians(
    moments: &[Moments],
    (means, deviations): (&[f32], &[f32]),
    (min_deviation, max_deviation): (f32, f32),
) -> (Vec<f32>, Vec<f32>) {
    let update_bin = |(bin, (&mean, &deviation)): (&Moments, (&f32, &f32))| {
        if bin.weight <= MIN_POSTERIOR_WEIGHT {
            return (mean, deviation);
        }
        let shift = bin.first / bin.weight;
        let variance = bin.second / bin.weight - shift * shift;
        let deviation = variance.max(0.0).sqrt() as f32;
        (
            (f64::from(mean) + shift) as f32,
            deviation.max(min_deviation).min(max_deviation),
        )
    };
    moments
        .iter()
        .zip(means.iter().zip(deviations))
        .map(update_bin)
        .unzip()
}

/// Builds a mixture with the given `means`, equal weights and a common `deviation`.
fn build_uniform_mixture(means: Vec<f32>, bin_count: usize, deviation: f32) -> Mixture {
    let component_count = means.len() / bin_count;
    Mixture {
        weights: vec![1.0 / component_count as f32; component_count],
        deviations: vec![deviation; means.len()],
        means,
        occlusion: None,
    }
}

struct EmProblem<'a> {
    rows: DataMatrix<'a>,
    settings: BackgroundSettings,
    limits: DeviationLimits,
}

impl<'a> EmProblem<'a> {
    fn new(rows: DataMatrix<'a>, settings: &BackgroundSettings) -> Result<Self> {
        let (min_deviation, (min, max)) = (settings.min_deviation, rows.find_min_max());
        require!(
            min_deviation > 0.0,
            "min_deviation must be positive, got {min_deviation}"
        );
        let limits = DeviationLimits {
            min_deviation,
            data_range: (max - min).max(2.0 * min_deviation),
        };
        Ok(Self {
            rows,
            settings: *settings,
            limits,
        })
    }

    fn run_expectation_step(&self, mixture: &Mixture) -> Result<Statistics> {
        OccludedBackground::new(mixture)?.compute_statistics(&self.rows.values)
    }

    fn run_em(&self, mut mixture: Mixture, monitor: &Monitor) -> Result<BackgroundFit> {
        let BackgroundSettings { max_iter, tol, .. } = self.settings;
        let mut statistics = self.run_expectation_step(&mixture)?;
        let mut free_energy = vec![-statistics.log_likelihood];
        for iteration in 0..max_iter {
            let updated = run_maximisation_step(&mixture, &statistics, self.limits);
            let previous = std::mem::replace(&mut statistics, self.run_expectation_step(&updated)?);
            let improvement = statistics.log_likelihood - previous.log_likelihood;
            let converged = improvement.abs() < tol * self.rows.row_count() as f64;
            // At the optimum, rounding can make the last step decrease the likelihood slightly.
            if !converged || improvement >= 0.0 {
                mixture = updated;
                free_energy.push(-statistics.log_likelihood);
            }
            if converged {
                monitor.advance(max_iter - iteration)?;
                return Ok(BackgroundFit {
                    mixture,
                    free_energy,
                    converged,
                });
            }
            monitor.advance(1)?;
        }
        Ok(BackgroundFit {
            mixture,
            free_energy,
            converged: false,
        })
    }

    fn initialise_mixture(&self, rng: &mut Pcg64) -> Result<Mixture> {
        let prototype_count = self.settings.prototype_count;
        if self.settings.initialisation == Initialisation::KMeansPlusPlus {
            let means = self.rows.select_k_means_plus_plus(prototype_count, rng);
            return Ok(self.build_initial_mixture(means, self.rows.compute_rms_deviation()));
        }
        let settings = BackgroundSettings {
            max_iter: PRUNING_ITERATIONS,
            ..self.settings
        };
        let subproblem = EmProblem {
            rows: self.rows.sample_for_prototypes(prototype_count, rng),
            settings,
            limits: self.limits,
        };
        let clusters = MedianClusters::fit(&subproblem.rows, 2 * prototype_count, rng);
        let deviation = clusters.estimate_deviation();
        let candidates = subproblem.build_initial_mixture(clusters.centres, deviation);
        let candidates = subproblem.run_em(candidates, &Monitor::default())?.mixture;
        let log_joint =
            OccludedBackground::new(&candidates)?.compute_log_joint(&subproblem.rows.values)?;
        let (retained, assignments) =
            prune_prototypes(&log_joint, candidates.component_count(), prototype_count);
        // EM never reassigns a bin from the foreground to a prototype, but recomputing the medians
        // does.
        let fallback_centres =
            DataMatrix::new(&candidates.means, self.rows.row_length)?.select_rows(retained);
        let clusters = MedianClusters::from_assignments(
            &subproblem.rows,
            assignments,
            fallback_centres.values.into_owned(),
        );
        let deviation = clusters.estimate_deviation();
        Ok(subproblem.build_initial_mixture(clusters.centres, deviation))
    }

    fn build_initial_mixture(&self, means: Vec<f32>, deviation: f32) -> Mixture {
        let bin_count = self.rows.row_length;
        let occlusion = self.settings.use_masks.then(|| Occlusion {
            peculiarity: vec![INITIAL_PECULIARITY; means.len()],
            means: self.rows.take_evenly_spaced().compute_mean(),
            deviations: vec![FOREGROUND_DEVIATION_BOUNDS.0 * self.limits.data_range; bin_count],
        });
        Mixture {
            occlusion,
            ..build_uniform_mixture(means, bin_count, deviation.max(self.limits.min_deviation))
        }
    }
}

/// Repeatedly removes the prototype whose removal least reduces its rows' log-joint, until
/// `target_count` remain. Returns their indices, and each row's most likely prototype as an index
/// into that list.
fn prune_prototypes(
    log_joint: &[f32],
    prototype_count: usize,
    target_count: usize,
) -> (Vec<usize>, Vec<usize>) {
    let (mut retained, mut joints): (Vec<usize>, _) = ((0..prototype_count).collect(), vec![]);
    loop {
        let (mut removal_costs, mut assignments) = (vec![0.0; retained.len()], vec![]);
        for row in log_joint.chunks_exact(prototype_count) {
            joints.clear();
            joints.extend(retained.iter().map(|&prototype| row[prototype]));
            let best = find_first_argmax(&joints);
            let max_joint = joints.swap_remove(best);
            removal_costs[best] += max_joint - joints.iter().copied().fold(f32::MIN, f32::max);
            assignments.push(best);
        }
        if retained.len() <= target_count {
            return (retained, assignments);
        }
        removal_costs.iter_mut().for_each(|cost| *cost = -*cost);
        retained.remove(find_first_argmax(&removal_costs));
    }
}
