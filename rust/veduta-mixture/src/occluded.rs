//! The occluded background model (Perina, Cristani and Murino 2010).
//!
//! A histogram h draws prototype b with probability π_b. Each bin i is then salient with
//! probability α_bi, and follows N(μ_bi, ψ_bi²), or else follows the shared foreground class:
//!
//! s_bi = α_bi·N(h_i; μ_bi, ψ_bi²),  f_bi = (1 − α_bi)·N(h_i; μ_ni, ψ_ni²),
//! p(h, b) = π_b·Π_i (s_bi + f_bi),  q_b ∝ p(h, b),  mask m_bi = s_bi/(s_bi + f_bi).
//!
//! Without a foreground class every mask is 1, which is a mixture of diagonal Gaussians.
//!
//! With x = log₂(s/f), log₂(s + f) = log₂ f + max(x, 0) + log₂(1 + 2^−|x|). The factors 1 + 2^−|x|
//! lie in (1, 2], so one logarithm is taken of their product; the same power gives the mask.
//! Replacing each factor with 1 or 2 gives cheap bounds, with which the expectation step skips
//! prototypes whose posterior is negligible.
//!
//! The moments of prototype b are Σw, Σwd and Σwd² for each bin, with w = q_b·m_bi and
//! d = h_i − μ_bi. Those of the foreground class have w = Σ_b q_b(1 − m_bi). The maximisation step
//! is in `em.rs`.

use std::f32::consts::{LOG2_E, TAU};

use fearless_simd::{dispatch, f32x16, prelude::*};
use veduta_kernels::math::load_vector;
use veduta_kernels::{LANES, Result, isa, pad_length, require};

use crate::Mixture;
use crate::statistics::{Moments, Statistics, sum_blocks};

mod expectation;
mod tile;

/// The base-2 log-density `peak + curvature·(h − mean)²` of sixteen bins.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct LogGaussian {
    mean: [f32; LANES],
    curvature: [f32; LANES],
    peak: [f32; LANES],
}

impl LogGaussian {
    /// Builds the log-densities of one histogram, adding `get_log_offset(bin)` to each. Padding
    /// bins have the constant value `padding`.
    fn build_row(
        means: &[f32],
        deviations: &[f32],
        get_log_offset: impl Fn(usize) -> f32,
        padding: f32,
    ) -> Vec<Self> {
        let padding_only = Self {
            mean: [0.0; LANES],
            curvature: [0.0; LANES],
            peak: [padding; LANES],
        };
        let mut gaussians = vec![padding_only; means.len().div_ceil(LANES)];
        for (bin, (&mean, deviation)) in means.iter().zip(deviations).enumerate() {
            let gaussian = &mut gaussians[bin / LANES];
            gaussian.mean[bin % LANES] = mean;
            gaussian.curvature[bin % LANES] = -0.5 * LOG2_E / (deviation * deviation);
            gaussian.peak[bin % LANES] = get_log_offset(bin) - (TAU.sqrt() * deviation).log2();
        }
        gaussians
    }

    #[inline(always)]
    fn compute_log_density<S: Simd>(&self, values: f32x16<S>) -> f32x16<S> {
        let simd = values.token();
        let difference = values - load_vector(simd, &self.mean);
        (difference * load_vector(simd, &self.curvature))
            .mul_add(difference, load_vector(simd, &self.peak))
    }
}

/// The model, prepared for inference.
pub struct OccludedBackground {
    bin_count: usize,
    /// For each prototype: log₂ of N(h; μ_b, ψ_b²)·α/(1 − α).
    prototypes: Vec<Vec<LogGaussian>>,
    foreground: Option<Vec<LogGaussian>>,
    /// log₂ π_b + Σ_i log₂(1 − α_bi).
    constants: Vec<f32>,
}

impl OccludedBackground {
    /// Prepares a mixture, with or without occlusion.
    pub fn new(mixture: &Mixture) -> Result<Self> {
        let Mixture {
            weights,
            means,
            deviations,
            occlusion: foreground,
        } = mixture;
        let bin_count = mixture.validate()?;
        let (mut prototypes, mut constants) = (vec![], vec![]);
        for (index, weight) in weights.iter().enumerate() {
            let range = index * bin_count..(index + 1) * bin_count;
            let peculiarity = foreground
                .as_ref()
                .map_or(&[][..], |class| &class.peculiarity[range.clone()]);
            let compute_log_odds = |bin: usize| {
                peculiarity
                    .get(bin)
                    .map_or(0.0, |alpha| (alpha / (1.0 - alpha)).log2())
            };
            let padding = if foreground.is_some() { -100.0 } else { 0.0 };
            prototypes.push(LogGaussian::build_row(
                &means[range.clone()],
                &deviations[range],
                compute_log_odds,
                padding,
            ));
            let log_occluded_probability: f64 = peculiarity
                .iter()
                .map(|&alpha| (1.0 - f64::from(alpha)).log2())
                .sum();
            constants.push(weight.log2() + log_occluded_probability as f32);
        }
        let foreground = foreground
            .as_ref()
            .map(|class| LogGaussian::build_row(&class.means, &class.deviations, |_| 0.0, 0.0));
        Ok(Self {
            bin_count,
            prototypes,
            foreground,
            constants,
        })
    }

    /// The prototype count and the bin count.
    pub fn shape(&self) -> (usize, usize) {
        (self.prototypes.len(), self.bin_count)
    }

    /// Returns ln p(h, b), with shape (histograms, prototypes).
    pub fn compute_log_joint(&self, histograms: &[f32]) -> Result<Vec<f32>> {
        self.validate_histograms(histograms)?;
        Ok(dispatch!(isa::get_level(), simd => tile::compute_log_joint(simd, self, histograms)))
    }

    /// Returns the masks m, with shape (histograms, prototypes, bins).
    pub fn compute_masks(&self, histograms: &[f32]) -> Result<Vec<f32>> {
        self.validate_histograms(histograms)?;
        Ok(dispatch!(isa::get_level(), simd => tile::compute_masks(simd, self, histograms)))
    }

    /// Runs the expectation step on the current rayon pool.
    pub fn compute_statistics(&self, histograms: &[f32]) -> Result<Statistics> {
        self.validate_histograms(histograms)?;
        let sum_block = |block: &[f32]| {
            dispatch!(isa::get_level(), simd => {
                expectation::sum_block(simd, self, block)
            })
        };
        let sums = sum_blocks(histograms, self.bin_count, sum_block);
        let padded_bin_count = pad_length(self.bin_count);
        let classes = sums.moments.chunks_exact(3 * padded_bin_count);
        let mut components: Vec<_> = classes
            .flat_map(|sums| {
                (0..self.bin_count).map(move |bin| Moments {
                    weight: sums[bin],
                    first: sums[padded_bin_count + bin],
                    second: sums[2 * padded_bin_count + bin],
                })
            })
            .collect();
        Ok(Statistics {
            log_likelihood: sums.log_likelihood,
            counts: sums.counts,
            foreground: components.split_off(self.prototypes.len() * self.bin_count),
            components,
        })
    }

    fn validate_histograms(&self, histograms: &[f32]) -> Result<()> {
        require!(
            histograms.len().is_multiple_of(self.bin_count),
            "histograms need {} bins each",
            self.bin_count
        );
        Ok(())
    }
}
