//! Times the solver at the problem size of training, for each instruction set, on one thread.
#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use veduta_kernels::{Monitor, isa};
use veduta_linear::{ExemplarSettings, fit_exemplar};

/// Generates rows whose L2 norm is about 1.
fn generate_noise(row_count: usize, row_length: usize) -> Vec<f32> {
    let hash = |index: u32| {
        let mixed = index.wrapping_mul(0x9E37_79B1).rotate_left(13);
        mixed.wrapping_mul(mixed | 1) as i32 as f32 / i32::MAX as f32
    };
    let scale = (3.0 / row_length as f32).sqrt();
    (0..(row_count * row_length) as u32)
        .map(|index| scale * hash(index))
        .collect()
}

fn bench_each_level<T: Send>(
    criterion: &mut Criterion,
    name: &str,
    function: impl Fn() -> T + Sync,
) {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    for level in isa::detect_levels().into_iter().take(3) {
        criterion.bench_function(
            &format!("{name} {}", isa::get_level_name(level)),
            |bencher| bencher.iter(|| pool.install(|| isa::with_level(level, &function))),
        );
    }
}

fn bench_exemplar(criterion: &mut Criterion) {
    let values = generate_noise(4001, 1984);
    let rows: Vec<&[f32]> = values.chunks(1984).collect();
    let settings = ExemplarSettings {
        positive_cost: 0.5,
        negative_cost: 0.01,
        tolerance: 1e-3,
    };
    bench_each_level(criterion, "exemplar against 4000×1984", || {
        fit_exemplar(&rows[..1], &rows[1..], settings, &Monitor::default()).unwrap()
    });
}

criterion_group!(benches, bench_exemplar);
criterion_main!(benches);
