//! Compares Gaussians, Fisher vectors and soft labels with reference implementations, on every
//! instruction set.

use std::f64::consts::TAU;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veduta_image::{CellGrid, Projection, WindowShape, Windows};
use veduta_kernels::isa;
use veduta_mixture::{
    FisherVectors, Gaussians, Mixture, OccludedBackground, SoftLabelSettings,
    compute_intersection_distances, convert_to_soft_labels,
};

/// Not a multiple of the SIMD width, so that padding is also tested.
const DIMENSION: usize = 21;

fn generate_values(length: usize, seed: u16, mean: f32, amplitude: f32) -> Vec<f32> {
    (0..length)
        .map(|index| {
            mean + amplitude * ((index * index % 9973 + usize::from(seed)) as f32 * 1.37).sin()
        })
        .collect()
}

struct ReferenceModel {
    weights: Vec<f32>,
    means: Vec<f32>,
    deviations: Vec<f32>,
    odd_length: usize,
}

impl ReferenceModel {
    fn new(component_count: usize, odd_length: usize, seed: u16) -> Self {
        let weights = vec![1.0 / component_count as f32; component_count];
        Self {
            weights,
            means: generate_values(component_count * DIMENSION, seed, 0.0, 1.0),
            deviations: generate_values(component_count * DIMENSION, !seed, 0.8, 0.3),
            odd_length,
        }
    }

    fn to_mixture(&self) -> Mixture {
        let [weights, means, deviations] =
            [&self.weights, &self.means, &self.deviations].map(Vec::clone);
        Mixture {
            weights,
            means,
            deviations,
            occlusion: None,
        }
    }

    fn to_gaussians(&self) -> Gaussians {
        Gaussians::new(&self.to_mixture(), self.odd_length).unwrap()
    }

    /// Returns the log-likelihood and the standardised moments.
    fn compute_statistics(&self, rows: &[f32]) -> (f64, Vec<f64>) {
        let signs = if self.odd_length > 0 {
            &[1.0, -1.0][..]
        } else {
            &[1.0]
        };
        let (mut likelihood, mut moments) = (0.0, vec![0.0; 2 * self.means.len()]);
        for row in rows.chunks(DIMENSION) {
            let mut terms = vec![];
            for (component, &sign) in (0..self.weights.len())
                .flat_map(|component| signs.iter().map(move |sign| (component, sign)))
            {
                let mut density = f64::from(self.weights[component]) / signs.len() as f64;
                let mut z = vec![];
                for index in 0..DIMENSION {
                    let value = row[index]
                        * if index + self.odd_length < DIMENSION {
                            1.0
                        } else {
                            sign
                        };
                    let deviation = f64::from(self.deviations[component * DIMENSION + index]);
                    z.push(
                        f64::from(value - self.means[component * DIMENSION + index]) / deviation,
                    );
                    density *= (-0.5 * z[index] * z[index]).exp() / (TAU.sqrt() * deviation);
                }
                terms.push((component, density, z));
            }
            let max_value = terms.iter().map(|term| term.1).fold(0.0, f64::max);
            terms.retain(|term| term.1 >= max_value / 64.0);
            let total: f64 = terms.iter().map(|term| term.1).sum();
            likelihood += total.ln();
            for (component, density, z) in terms {
                for index in 0..DIMENSION {
                    moments[2 * component * DIMENSION + index] += density / total * z[index];
                    moments[(2 * component + 1) * DIMENSION + index] +=
                        density / total * (z[index] * z[index] - 1.0);
                }
            }
        }
        (likelihood, moments)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn statistics_match_reference(component_count in 1..70usize, odd_length in 0..9usize, row_count in 1..60usize, seed: u16) {
        let (mixture, rows) = (ReferenceModel::new(component_count, odd_length, seed), generate_values(row_count * DIMENSION, seed / 2, 0.0, 1.0));
        let (likelihood, moments) = mixture.compute_statistics(&rows);
        for level in isa::detect_levels() {
            // Inside a pool, rayon processes this few rows on the calling thread, which has the
            // `level` override.
            let actual = rayon::scope(|_| isa::with_level(level, || mixture.to_gaussians().compute_statistics(&rows).unwrap()));
            prop_assert!((actual.log_likelihood - likelihood).abs() < 1e-4 * likelihood.abs());
            for (index, actual) in actual.components.iter().enumerate() {
                let (deviation, expected) = (f64::from(mixture.deviations[index]), &moments[index + index / DIMENSION * DIMENSION..]);
                prop_assert!((actual.first / deviation - expected[0]).abs() < 1e-3);
                prop_assert!((actual.second / deviation.powi(2) - actual.weight - expected[DIMENSION]).abs() < 1e-3);
            }
        }
    }

    #[test]
    fn fisher_regions_have_unit_norm_and_attribution_sums_to_the_score(component_count in 1..20usize, odd_length in 0..9usize, bands in 1..4usize, seed: u16) {
        let grid = CellGrid::new(generate_values(12 * 9 * 4, seed, 0.0, 1.0), [12, 9, 4], [0.0; 2], [1.0 / 9.0, 1.0 / 12.0]).unwrap();
        let windows = Windows::new(&[grid], WindowShape { size: 2, stride: 1, band_count: bands }).unwrap();
        let projection = Projection::new(&generate_values(16 * DIMENSION, 1, 0.0, 0.3), &[0.1; 3 * DIMENSION], 2, None).unwrap();
        let mixture = ReferenceModel::new(component_count, odd_length, seed).to_gaussians();
        let fisher = FisherVectors::new(projection, mixture).unwrap();
        for level in isa::detect_levels() {
            let moments = isa::with_level(level, || fisher.compute_moments(&windows).unwrap());
            let gains = isa::with_level(level, || fisher.compute_gains(&moments, &[1.0; 4]));
            let apply_gains = |values: &[f32]| -> Vec<f32> { values.iter().zip(&gains).map(|(value, gain)| value * gain).collect() };
            let vector = apply_gains(&moments);
            for region in vector.chunks(2 * component_count * DIMENSION) {
                prop_assert!((region.iter().map(|value| value * value).sum::<f32>() - 1.0).abs() < 1e-4);
            }
            let weights = generate_values(vector.len(), seed, 0.0, 1.0);
            let attribution = isa::with_level(level, || fisher.compute_attribution(&windows, &apply_gains(&weights)).unwrap());
            let score: f32 = weights.iter().zip(&vector).map(|(weight, value)| weight * value).sum();
            prop_assert!((attribution.iter().sum::<f32>() - score).abs() < 1e-3);
        }
    }

    #[test]
    fn labels_and_distances_match_reference(component_count in 1..40usize, sector_count in 1..9usize, seed: u16) {
        let (mixture, rows) = (ReferenceModel::new(component_count, 0, seed), generate_values(sector_count * DIMENSION, seed / 2, 0.5, 0.5));
        let model = OccludedBackground::new(&mixture.to_mixture()).unwrap();
        let (joint, mut expected) = (model.compute_log_joint(&rows).unwrap(), vec![]);
        for joint in joint.chunks(component_count) {
            let max_value = joint.iter().copied().fold(f32::MIN, f32::max);
            let total = joint.iter().map(|value| ((value - max_value) / 3.0).exp()).sum::<f32>() * (1.0 + ((-20.0 - max_value) / 4.0).exp());
            expected.extend(joint.iter().map(|value| ((value - max_value) / 3.0).exp() / total));
        }
        for level in isa::detect_levels() {
            let settings = SoftLabelSettings { temperature: 3.0, outlier_threshold: -20.0, outlier_width: 4.0 };
            let mut labels = joint.clone();
            isa::with_level(level, || convert_to_soft_labels(&mut labels, component_count, settings).unwrap());
            prop_assert!(labels.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-4));
            let distances = isa::with_level(level, || compute_intersection_distances(&rows, &mixture.deviations, DIMENSION).unwrap());
            for (index, distance) in distances.into_iter().enumerate() {
                let (row, prototype) = (&rows[index / component_count * DIMENSION..][..DIMENSION], &mixture.deviations[index % component_count * DIMENSION..]);
                let intersection: f32 = row.iter().zip(prototype).map(|(a, b)| a.min(*b)).sum();
                prop_assert!((distance - 1.0 + intersection / row.iter().sum::<f32>()).abs() < 1e-5);
            }
        }
    }
}
