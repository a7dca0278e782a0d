//! Compares the occluded background model with its equations in f64, on every instruction set.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veduta_kernels::{Error, Monitor, isa};
use veduta_mixture::{
    BackgroundSettings, Initialisation, Mixture, Moments, OccludedBackground, Occlusion,
    fit_background, refine_background,
};

const FOREGROUND_MEAN: f32 = 0.4;
const FOREGROUND_DEVIATION: f32 = 0.6;

fn generate_noise(count: usize, seed: u32, low: f32, high: f32) -> Vec<f32> {
    let hash = |index: u32| {
        let mixed = (index ^ seed).wrapping_mul(0x9E37_79B1).rotate_left(13);
        mixed.wrapping_mul(mixed | 1) as f32 / u32::MAX as f32
    };
    (0..count as u32)
        .map(|index| low + (high - low) * hash(index))
        .collect()
}

fn compute_density(value: f32, mean: f32, deviation: f32) -> f64 {
    let z = f64::from((value - mean) / deviation);
    (-z * z / 2.0).exp() / (f64::from(deviation) * std::f64::consts::TAU.sqrt())
}

struct ReferenceModel {
    bin_count: usize,
    weights: Vec<f32>,
    means: Vec<f32>,
    deviations: Vec<f32>,
    peculiarity: Option<Vec<f32>>,
}

impl ReferenceModel {
    fn new(prototype_count: usize, bin_count: usize, use_masks: bool, seed: u32) -> Self {
        Self {
            bin_count,
            weights: generate_noise(prototype_count, seed, 0.1, 1.0),
            means: generate_noise(prototype_count * bin_count, seed.rotate_left(8), 0.3, 0.7),
            deviations: generate_noise(
                prototype_count * bin_count,
                seed.rotate_left(16),
                0.05,
                0.3,
            ),
            peculiarity: use_masks
                .then(|| generate_noise(prototype_count * bin_count, !seed, 0.001, 0.999)),
        }
    }

    fn to_mixture(&self) -> Mixture {
        let occlusion = self.peculiarity.clone().map(|peculiarity| Occlusion {
            peculiarity,
            means: vec![FOREGROUND_MEAN; self.bin_count],
            deviations: vec![FOREGROUND_DEVIATION; self.bin_count],
        });
        let [weights, means, deviations] =
            [&self.weights, &self.means, &self.deviations].map(Vec::clone);
        Mixture {
            weights,
            means,
            deviations,
            occlusion,
        }
    }

    fn to_model(&self) -> OccludedBackground {
        OccludedBackground::new(&self.to_mixture()).unwrap()
    }

    /// Returns ln p(h, b) for each prototype, and the masks.
    fn infer_row(&self, row: &[f32]) -> (Vec<f64>, Vec<f64>) {
        let mut joint: Vec<f64> = self
            .weights
            .iter()
            .map(|&weight| f64::from(weight).ln())
            .collect();
        let mut masks = vec![];
        for (index, &value) in row.iter().cycle().take(self.means.len()).enumerate() {
            let alpha = self
                .peculiarity
                .as_ref()
                .map_or(1.0, |map| f64::from(map[index]));
            let salient = alpha * compute_density(value, self.means[index], self.deviations[index]);
            let occluded =
                (1.0 - alpha) * compute_density(value, FOREGROUND_MEAN, FOREGROUND_DEVIATION);
            joint[index / self.bin_count] += (salient + occluded).ln();
            masks.push(salient / (salient + occluded));
        }
        (joint, masks)
    }

    /// Returns the log-likelihood, the counts, and the moments with shape (classes, 3, bins).
    fn compute_statistics(&self, rows: &[f32]) -> (f64, Vec<f64>, Vec<f64>) {
        let prototype_count = self.weights.len();
        let (mut total, mut counts) = (0.0, vec![0.0; prototype_count]);
        let mut moments = vec![0.0; (prototype_count + 1) * 3 * self.bin_count];
        for row in rows.chunks(self.bin_count) {
            let (joint, masks) = self.infer_row(row);
            let max_joint = joint.iter().copied().fold(f64::MIN, f64::max);
            let likelihood = max_joint
                + joint
                    .iter()
                    .map(|x| (x - max_joint).exp())
                    .sum::<f64>()
                    .ln();
            total += likelihood;
            for (index, mask) in masks.iter().enumerate() {
                let (prototype, bin) = (index / self.bin_count, index % self.bin_count);
                let posterior = (joint[prototype] - likelihood).exp();
                counts[prototype] += posterior / self.bin_count as f64;
                for (class, weight, mean) in [
                    (prototype, posterior * mask, self.means[index]),
                    (prototype_count, posterior * (1.0 - mask), FOREGROUND_MEAN),
                ] {
                    for order in 0..3 {
                        moments[(class * 3 + order) * self.bin_count + bin] +=
                            weight * f64::from(row[bin] - mean).powi(order as i32);
                    }
                }
            }
        }
        (total, counts, moments)
    }
}

fn assert_close<T: Copy + Into<f64>>(actual: &[T], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (&actual, expected) in actual.iter().zip(expected) {
        let error = (actual.into() - expected).abs();
        assert!(
            error <= tolerance * (1.0 + expected.abs()),
            "got {}, expected {expected}",
            actual.into()
        );
    }
}

fn assert_inference_matches_reference(reference: &ReferenceModel, rows: &[f32]) {
    let per_row = rows
        .chunks(reference.bin_count)
        .map(|row| reference.infer_row(row));
    let (joint, masks): (Vec<_>, Vec<_>) = per_row.unzip();
    let (likelihood, counts, moments) = reference.compute_statistics(rows);
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    let model = reference.to_model();
    for level in isa::detect_levels() {
        let assert_matches = || {
            assert_close(
                &model.compute_log_joint(rows).unwrap(),
                &joint.concat(),
                2e-4,
            );
            assert_close(&model.compute_masks(rows).unwrap(), &masks.concat(), 1e-5);
            let actual = model.compute_statistics(rows).unwrap();
            assert_close(&[actual.log_likelihood], &[likelihood], 2e-4);
            assert_close(&actual.counts, &counts, 1e-3);
            let classes = actual
                .components
                .chunks(reference.bin_count)
                .chain([&actual.foreground[..]]);
            let orders: [fn(&Moments) -> f64; 3] =
                [|bin| bin.weight, |bin| bin.first, |bin| bin.second];
            let flat_moments = classes
                .flat_map(|bins| orders.iter().flat_map(move |order| bins.iter().map(order)));
            assert_close(&flat_moments.collect::<Vec<_>>(), &moments, 1e-3);
        };
        pool.install(|| isa::with_level(level, assert_matches));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn inference_matches_reference(prototype_count in 1..20usize, bin_count in 1..70usize, row_count in 0..20usize, use_masks: bool, seed: u32) {
        assert_inference_matches_reference(&ReferenceModel::new(prototype_count, bin_count, use_masks, seed), &generate_noise(row_count * bin_count, seed.rotate_left(24), 0.0, 1.0));
    }
}

#[test]
fn inference_matches_reference_for_long_rows_and_many_rows() {
    for (bin_count, row_count) in [(4000, 3), (5, 1100)] {
        assert_inference_matches_reference(
            &ReferenceModel::new(2, bin_count, true, 7),
            &generate_noise(row_count * bin_count, 99, 0.0, 1.0),
        );
    }
}

const SETTINGS: BackgroundSettings = BackgroundSettings {
    prototype_count: 3,
    max_iter: 1,
    tol: 0.0,
    n_init: 2,
    min_deviation: 1e-3,
    use_masks: true,
    initialisation: Initialisation::Robust,
    seed: 0,
};

#[test]
fn maximisation_step_matches_reference() {
    let bin_count = 5;
    let reference = ReferenceModel::new(3, 5, true, 5);
    let rows = generate_noise(5 * 400, 1, 0.0, 1.0);
    let (_, counts, moments) = reference.compute_statistics(&rows);
    let actual = refine_background(
        &rows,
        reference.to_mixture(),
        &SETTINGS,
        &Monitor::default(),
    );
    let (actual, mut expected) = (actual.unwrap().mixture, [vec![], vec![], vec![]]);
    for (index, &mean) in reference.means.iter().enumerate() {
        let [weight, first, second] = [0, 1, 2]
            .map(|order| moments[(index / bin_count * 3 + order) * bin_count + index % bin_count]);
        expected[0].push(f64::from(mean) + first / weight);
        expected[1].push((second / weight - (first / weight).powi(2)).sqrt());
        expected[2].push((weight / counts[index / bin_count]).clamp(1e-3, 0.999));
    }
    assert_close(
        &actual.weights,
        &counts.iter().map(|count| count / 400.0).collect::<Vec<_>>(),
        1e-4,
    );
    assert_close(&actual.means, &expected[0], 1e-4);
    assert_close(&actual.deviations, &expected[1], 1e-4);
    assert_close(&actual.occlusion.unwrap().peculiarity, &expected[2], 1e-4);
}

#[test]
fn fit_decreases_free_energy_and_is_invariant_to_thread_count() {
    let rows = generate_noise(9 * 3000, 1, 0.0, 1.0);
    let settings = BackgroundSettings {
        max_iter: 8,
        ..SETTINGS
    };
    let [single_threaded, multi_threaded] = [1, 3].map(|thread_count| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build();
        let monitor = Monitor::default();
        let fit = pool
            .unwrap()
            .install(|| fit_background(&rows, 9, &settings, &monitor).unwrap());
        assert_eq!(monitor.progress(), 1.0);
        fit
    });
    assert_eq!(single_threaded.mixture, multi_threaded.mixture);
    assert!(
        single_threaded.free_energy.len() == 9
            && single_threaded
                .free_energy
                .is_sorted_by(|earlier, later| earlier > later)
    );
}

#[test]
fn cancelled_fit_returns_cancelled_error() {
    let (rows, monitor) = (generate_noise(9 * 30, 1, 0.0, 1.0), Monitor::default());
    monitor.cancel();
    assert_eq!(
        fit_background(&rows, 9, &SETTINGS, &monitor).err(),
        Some(Error::Cancelled)
    );
}

#[test]
fn invalid_mixtures_and_incomplete_rows_are_rejected() {
    let valid = ReferenceModel::new(2, 4, true, 0).to_mixture();
    for invalid in [
        Mixture {
            weights: vec![],
            ..valid.clone()
        },
        Mixture {
            deviations: vec![0.0; 8],
            ..valid.clone()
        },
        Mixture {
            deviations: vec![1.0; 7],
            ..valid.clone()
        },
    ] {
        assert!(OccludedBackground::new(&invalid).is_err());
    }
    assert!(
        OccludedBackground::new(&valid)
            .unwrap()
            .compute_statistics(&[0.0; 6])
            .is_err()
    );
}
