//! Times 750 detectors of 8×8×31 on the 60×80 cells of a 640×480 photo, in multiply-adds per
//! second.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use veduta_detect::{Descriptors, Detectors};
use veduta_image::{CellGrid, WindowShape, Windows};
use veduta_kernels::matmul::Matrix;

fn bench_scoring(criterion: &mut Criterion) {
    let generate_values = |count: usize| {
        (0..count)
            .map(|index| (index as f32).sin())
            .collect::<Vec<_>>()
    };
    let grid = CellGrid::new(
        generate_values(60 * 80 * 31),
        [60, 80, 31],
        [0.0; 2],
        [1.0 / 80.0, 1.0 / 60.0],
    )
    .unwrap();
    let photo = Descriptors::from_windows(
        Windows::new(
            &[grid],
            WindowShape {
                size: 8,
                stride: 1,
                band_count: 3,
            },
        )
        .unwrap(),
    );
    let bank = Detectors::new(Matrix::from_rows(&generate_values(750 * 1984), 1984), 8, 0).unwrap();
    let mut group = criterion.benchmark_group("750 detectors");
    group.throughput(Throughput::Elements(
        (750 * 1984 * photo.windows().boxes().len()) as u64,
    ));
    group.bench_function("best", |bencher| {
        bencher.iter(|| bank.find_best_per_band(&photo))
    });
    group.bench_function("excess", |bencher| {
        bencher.iter(|| bank.pool_excess(&photo, 0.2))
    });
    group.bench_function("top five", |bencher| {
        bencher.iter(|| bank.find_top_matches(&photo, 5, 0.5))
    });
}

criterion_group!(benches, bench_scoring);
criterion_main!(benches);
