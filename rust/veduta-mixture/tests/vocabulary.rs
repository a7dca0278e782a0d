//! Tests vocabulary fitting on descriptors sampled from known Gaussians.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_kernels::{Error, Monitor};
use veduta_mixture::{Mixture, fit_vocabulary};

/// The last value is odd.
const MEANS: [[f32; 3]; 2] = [[-3.0, 1.0, 2.0], [3.0, -2.0, 3.0]];
const WEIGHTS: [f32; 2] = [0.25, 0.75];
const DEVIATION: f32 = 0.6;

fn sample_descriptors(half_mirrored: bool) -> Vec<f32> {
    let mut rng = Pcg64::seed_from_u64(0);
    let sample_row = |row: usize| {
        // The sum of twelve uniform values is approximately Gaussian with unit variance.
        let mut sample_normal = || (0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0;
        let [x, y, odd] = MEANS[(row % 4).min(1)].map(|mean| mean + DEVIATION * sample_normal());
        [
            x,
            y,
            if half_mirrored && row % 8 < 4 {
                -odd
            } else {
                odd
            },
        ]
    };
    (0..8000).flat_map(sample_row).collect()
}

fn fit_mixture(
    descriptors: &[f32],
    odd_length: usize,
    component_count: usize,
) -> veduta_kernels::Result<Mixture> {
    fit_vocabulary(
        descriptors,
        3,
        odd_length,
        component_count,
        1,
        &Monitor::default(),
    )
}

#[test]
fn fit_recovers_gaussians_and_merges_mirror_images() {
    for odd_length in [0, 1] {
        let mixture = fit_mixture(&sample_descriptors(odd_length > 0), odd_length, 2).unwrap();
        assert_eq!(mixture.validate(), Ok(3));
        let true_components: Vec<_> = mixture
            .means
            .chunks(3)
            .map(|mean| usize::from(mean[0] > 0.0))
            .collect();
        assert_ne!(true_components[0], true_components[1]);
        for ((mean, weight), true_component) in mixture
            .means
            .chunks(3)
            .zip(&mixture.weights)
            .zip(true_components)
        {
            assert!((weight - WEIGHTS[true_component]).abs() < 0.01);
            for (actual, expected) in [mean[0], mean[1], mean[2].abs()]
                .into_iter()
                .zip(MEANS[true_component])
            {
                assert!((actual - expected).abs() < 0.05, "{mixture:?}");
            }
        }
        let is_close = |deviation: &f32| (deviation - DEVIATION).abs() < 0.05;
        assert!(mixture.deviations.iter().all(is_close), "{mixture:?}");
    }
}

#[test]
fn fit_is_invariant_to_thread_count() {
    let fit_with_threads = |thread_count| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .build()
            .unwrap();
        pool.install(|| fit_mixture(&sample_descriptors(true), 1, 7).unwrap())
    };
    assert_eq!(fit_with_threads(1), fit_with_threads(3));
}

#[test]
fn fit_accepts_fewer_distinct_descriptors_than_components() {
    let mixture = fit_mixture(&[0.5; 6], 1, 5).unwrap();
    assert_eq!((mixture.validate(), mixture.component_count()), (Ok(3), 5));
    assert!((mixture.weights.iter().sum::<f32>() - 1.0).abs() < 1e-5);
    assert!(mixture.means.iter().all(|mean| (mean - 0.5).abs() < 1e-3));
}

#[test]
fn fit_rejects_invalid_input_and_can_be_cancelled() {
    for (descriptors, odd_length, component_count) in [
        (&[][..], 0, 2),
        (&[1.0; 4], 0, 2),
        (&[f32::NAN; 6], 0, 2),
        (&[1.0; 6], 4, 2),
        (&[1.0; 6], 0, 0),
    ] {
        assert!(matches!(
            fit_mixture(descriptors, odd_length, component_count),
            Err(Error::InvalidInput(_))
        ));
    }
    let monitor = Monitor::default();
    monitor.cancel();
    assert_eq!(
        fit_vocabulary(&sample_descriptors(false), 3, 0, 2, 0, &monitor),
        Err(Error::Cancelled)
    );
}
