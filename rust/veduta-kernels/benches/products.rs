//! Multiply-adds per second, for each instruction set.
#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::int8::{Int8Matrix, QuantisedRows};
use veduta_kernels::isa;
use veduta_kernels::matmul::{Matrix, PackedMatrix};

const CHAIN_COUNT: usize = 12;
const ROW_COUNT: usize = 48;
const COLUMN_COUNT: usize = 64;

/// Runs register-only multiply-adds, in enough independent chains to hide their latency.
#[simd]
fn run_multiply_adds<S: Simd>(simd: S, step_count: usize) -> f32 {
    let factor = S::f32s::splat(simd, black_box(0.5));
    let mut chains = [factor; CHAIN_COUNT];
    for (index, chain) in chains.iter_mut().enumerate() {
        *chain += index as f32;
    }
    for _ in 0..step_count / S::f32s::LEN {
        for chain in &mut chains {
            *chain = chain.mul_add(factor, factor);
        }
    }
    chains.iter().map(|chain| chain.reduce_sum()).sum()
}

fn bench_peak_throughput(criterion: &mut Criterion) {
    let (step_count, mut group) = (1 << 16, criterion.benchmark_group("peak"));
    group.throughput(Throughput::Elements((step_count * CHAIN_COUNT) as u64));
    for level in isa::detect_levels().into_iter().take(2) {
        group.bench_function(format!("f32 {}", isa::get_level_name(level)), |bencher| {
            bencher.iter(|| dispatch!(level, simd => run_multiply_adds(simd, step_count)))
        });
    }
}

fn bench_products(criterion: &mut Criterion) {
    for depth in [96, 2048] {
        let values: Vec<f32> = (0..depth * COLUMN_COUNT)
            .map(|index| (index as f32).sin())
            .collect();
        let right = Matrix::from_rows(&values, COLUMN_COUNT);
        let (float_matrix, int8_matrix) = (PackedMatrix::new(right), Int8Matrix::new(right, 1));
        let activations = vec![3; ROW_COUNT * 32 + depth];
        let starts: Vec<u32> = (0..ROW_COUNT as u32).map(|row| row * 32).collect();
        let rows = QuantisedRows {
            bytes: &activations,
            starts: &starts,
            segment_stride: 0,
            zero_point: 0,
        };
        let left = Matrix::from_rows(&values[..ROW_COUNT * depth], depth);
        let mut output = vec![0.0; ROW_COUNT * COLUMN_COUNT];
        let mut group = criterion.benchmark_group(format!("depth {depth}"));
        group.throughput(Throughput::Elements(
            (ROW_COUNT * COLUMN_COUNT * depth) as u64,
        ));
        for level in isa::detect_levels().into_iter().take(2) {
            isa::with_level(level, || {
                group.bench_function(format!("f32 {}", isa::get_level_name(level)), |bencher| {
                    bencher.iter(|| float_matrix.multiply(left, &mut output))
                });
                group.bench_function(format!("int8 {}", isa::get_level_name(level)), |bencher| {
                    bencher.iter(|| int8_matrix.multiply(rows, 0..COLUMN_COUNT, &mut output))
                });
            });
        }
    }
}

criterion_group!(benches, bench_peak_throughput, bench_products);
criterion_main!(benches);
