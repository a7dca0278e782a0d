//! Times expectation steps on 12,800 rows, on one thread.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use veduta_mixture::{Gaussians, Mixture, OccludedBackground, Occlusion};

const ROW_COUNT: usize = 12_800;

fn bench_expectation_steps(criterion: &mut Criterion) {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    let rows: Vec<f32> = (0..ROW_COUNT * 128)
        .map(|index: usize| 0.5 + 0.5 * ((index * index % 9973) as f32).sin())
        .collect();
    let build_mixture = |component_count: usize, bin_count: usize, deviation: f32| Mixture {
        weights: vec![1.0 / component_count as f32; component_count],
        means: rows[..component_count * bin_count].to_vec(),
        deviations: vec![deviation; component_count * bin_count],
        occlusion: None,
    };
    let occlusion = Some(Occlusion {
        peculiarity: vec![0.8; 6 * 128],
        means: vec![0.5; 128],
        deviations: vec![0.6; 128],
    });
    let occluded = OccludedBackground::new(&Mixture {
        occlusion,
        ..build_mixture(6, 128, 0.2)
    })
    .unwrap();
    criterion.bench_function("occluded, 6 prototypes of 128 bins", |bencher| {
        bencher.iter(|| pool.install(|| occluded.compute_statistics(&rows)))
    });
    let gaussians = Gaussians::new(&build_mixture(64, 48, 0.3), 24).unwrap();
    criterion.bench_function("64 mirrored Gaussians of 48 values", |bencher| {
        bencher.iter(|| pool.install(|| gaussians.compute_statistics(&rows[..ROW_COUNT * 48])))
    });
    // The cost of the same vocabulary in the exact kernel, which justifies having two kernels.
    let exact = OccludedBackground::new(&build_mixture(128, 48, 0.3)).unwrap();
    criterion.bench_function("128 exact Gaussians of 48 values", |bencher| {
        bencher.iter(|| pool.install(|| exact.compute_statistics(&rows[..ROW_COUNT * 48])))
    });
}

criterion_group!(benches, bench_expectation_steps);
criterion_main!(benches);
