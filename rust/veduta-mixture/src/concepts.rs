//! Soft labels and histogram distances for assigning sectors to background concepts.
//!
//! Soft labels are the posteriors at temperature T, discounted for outliers that no prototype fits,
//! such as foreground objects. With l_b = ln p(h, b) and l* = max_b l_b,
//!
//! label_b = softmax(l/T)_b / (1 + exp((l₀ − l*)/σ)).

use std::f32::consts::LOG2_E;

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::{as_vectors_mut, exp2, find_min_max, load_vector};
use veduta_kernels::{Result, isa, pad_length, require};

/// The parameters of [`convert_to_soft_labels`].
#[derive(Clone, Copy)]
pub struct SoftLabelSettings {
    /// T: the softmax temperature.
    pub temperature: f32,
    /// l₀: the log-density at which a sector's labels sum to ½.
    pub outlier_threshold: f32,
    /// σ: the width of the logistic discount, in nats.
    pub outlier_width: f32,
}

/// Replaces ln p(h, b) in `log_joint`, of shape (sectors, `prototype_count`), with soft labels.
pub fn convert_to_soft_labels(
    log_joint: &mut [f32],
    prototype_count: usize,
    settings: SoftLabelSettings,
) -> Result<()> {
    require!(
        prototype_count > 0 && settings.temperature > 0.0 && settings.outlier_width > 0.0,
        "prototype count, temperature and width must be positive, got {prototype_count}, {} and {}",
        settings.temperature,
        settings.outlier_width
    );
    dispatch!(isa::get_level(), simd => convert_rows(simd, log_joint, prototype_count, settings));
    Ok(())
}

#[simd]
fn convert_rows<S: Simd>(
    simd: S,
    log_joint: &mut [f32],
    prototype_count: usize,
    settings: SoftLabelSettings,
) {
    let mut labels = vec![0.0; pad_length(prototype_count)];
    for joint in log_joint.chunks_exact_mut(prototype_count) {
        let (max_joint, mut totals) = (find_min_max(simd, joint).1, f32x16::splat(simd, 0.0));
        labels[..prototype_count].copy_from_slice(joint);
        labels[prototype_count..].fill(f32::NEG_INFINITY);
        for vector in as_vectors_mut(&mut labels) {
            // The lower clamp keeps the pooled sums from becoming subnormal.
            let likelihoods = exp2(
                ((load_vector(simd, vector) - max_joint) * (LOG2_E / settings.temperature))
                    .max(-50.0),
            );
            likelihoods.store_slice(vector);
            totals += likelihoods;
        }
        let discount = 1.0
            + ((settings.outlier_threshold - max_joint) / settings.outlier_width)
                .min(10.0)
                .exp();
        let scale = 1.0 / (totals.reduce_sum() * discount);
        joint
            .iter_mut()
            .zip(&labels)
            .for_each(|(value, label)| *value = label * scale);
    }
}

/// Returns D = 1 − Σ min(h, μ)/Σ h, with shape (histograms, prototypes).
pub fn compute_intersection_distances(
    histograms: &[f32],
    prototypes: &[f32],
    bin_count: usize,
) -> Result<Vec<f32>> {
    require!(
        bin_count > 0
            && histograms.len().is_multiple_of(bin_count)
            && prototypes.len().is_multiple_of(bin_count),
        "histograms and prototypes need {bin_count} bins each"
    );
    Ok(dispatch!(isa::get_level(), simd => {
        intersect_histograms(simd, histograms, prototypes, bin_count)
    }))
}

#[simd]
fn intersect_histograms<S: Simd>(
    _: S,
    histograms: &[f32],
    prototypes: &[f32],
    bin_count: usize,
) -> Vec<f32> {
    let prototype_count = prototypes.len() / bin_count;
    // With the prototypes transposed, the innermost loop is over prototypes and needs no reduction.
    let mut transposed = vec![0.0; bin_count * pad_length(prototype_count)];
    for (index, &value) in prototypes.iter().enumerate() {
        transposed[index % bin_count * pad_length(prototype_count) + index / bin_count] = value;
    }
    let mut distances = Vec::with_capacity(histograms.len() / bin_count * prototype_count);
    let mut intersection = vec![0.0; pad_length(prototype_count)];
    for histogram in histograms.chunks_exact(bin_count) {
        intersection.fill(0.0);
        for (&value, row) in histogram
            .iter()
            .zip(transposed.chunks_exact(pad_length(prototype_count).max(1)))
        {
            for (intersection, &prototype) in intersection.iter_mut().zip(row) {
                *intersection += if value < prototype { value } else { prototype };
            }
        }
        let total = histogram.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        distances.extend(
            intersection[..prototype_count]
                .iter()
                .map(|intersection| 1.0 - intersection / total),
        );
    }
    distances
}
