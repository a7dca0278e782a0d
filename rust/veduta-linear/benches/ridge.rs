//! Times storing vectors, and fitting 15 classes with five folds by each solver.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use veduta_kernels::Monitor;
use veduta_linear::{FeatureBlock, RidgeProblem, VectorStore, fit_ridge};

const ROW_COUNT: usize = 1500;
const ROW_LENGTH: usize = 20_000;
const CLASS_COUNT: usize = 15;

fn build_store(vectors: &[f32], max_memory_bytes: usize) -> VectorStore {
    let block = FeatureBlock {
        length: ROW_LENGTH,
        weight: 1.0,
        equalise_variance: false,
        supervised: false,
    };
    let mut store = VectorStore::new(vec![block], max_memory_bytes).unwrap();
    vectors
        .chunks(ROW_LENGTH)
        .for_each(|vector| store.push(vector).unwrap());
    store
}

fn bench_ridge(criterion: &mut Criterion) {
    let mut rng = Pcg64::seed_from_u64(0);
    let labels: Vec<_> = (0..ROW_COUNT).map(|row| row % CLASS_COUNT).collect();
    let folds: Vec<_> = (0..ROW_COUNT)
        .map(|row| Some(row / CLASS_COUNT % 5))
        .collect();
    let generate_value = |index: usize| {
        let signal = f32::from(index % ROW_LENGTH % CLASS_COUNT == labels[index / ROW_LENGTH]);
        0.2 * signal + rng.random_range(-1.0..1.0)
    };
    let vectors: Vec<_> = (0..ROW_COUNT * ROW_LENGTH).map(generate_value).collect();

    let mut group = criterion.benchmark_group(format!("{ROW_COUNT}×{ROW_LENGTH}"));
    group
        .sample_size(10)
        .throughput(Throughput::Elements(ROW_COUNT as u64));
    group.bench_function("store", |bencher| {
        bencher.iter(|| build_store(&vectors, usize::MAX))
    });
    for (name, max_memory_bytes, max_exact_rows) in [
        ("exact", usize::MAX, ROW_COUNT),
        ("exact, from a file", 0, ROW_COUNT),
        ("streamed", usize::MAX, 0),
    ] {
        let store = build_store(&vectors, max_memory_bytes);
        let problem = RidgeProblem {
            class_count: CLASS_COUNT,
            labels: &labels,
            penalties: &[0.06; ROW_COUNT],
            folds: &folds,
            is_mined: &[false; ROW_COUNT],
            max_exact_rows,
            seed: 0,
        };
        group.bench_function(name, |bencher| {
            bencher.iter(|| fit_ridge(&store, problem, &Monitor::default()).unwrap())
        });
    }
}

criterion_group!(benches, bench_ridge);
criterion_main!(benches);
