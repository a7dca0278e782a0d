//! The similarity of each training vector to the mean of the vectors outside its fold.

use rayon::prelude::*;
use veduta_kernels::rows::compute_row_products;
use veduta_kernels::{Monitor, require};

use crate::{Result, Standardisation, VectorStore};

/// Returns, with shape (`query_count`, blocks), each block's dot product between one of the first
/// `query_count` rows and the mean of the rows outside its fold. Rows are not standardised. The
/// result is NaN for a row that has no fold, or whose fold contains every row.
pub fn compute_held_out_similarities(
    store: &VectorStore,
    folds: &[Option<usize>],
    query_count: usize,
    monitor: &Monitor,
) -> Result<Vec<f32>> {
    let (row_count, row_length) = (store.row_count(), store.row_length());
    require!(
        folds.len() == row_count && query_count <= row_count,
        "expected {row_count} folds and query_count <= {row_count}, got {} and {query_count}",
        folds.len()
    );
    let identity = Standardisation {
        mean: vec![0.0; row_length],
        scales: vec![1.0; row_length],
    };
    let (mean, block_ranges): (_, Vec<_>) = (
        store.compute_standardisation().mean,
        store.block_ranges().map(|(range, _)| range).collect(),
    );
    let mut rows: Vec<_> = (0..row_count).filter(|&row| folds[row].is_some()).collect();
    rows.sort_by_key(|&row| folds[row]);
    let score_fold = |fold: &[usize]| {
        let (mut sum_outside_fold, mut vector): (Vec<_>, _) = (
            mean.iter().map(|mean| mean * row_count as f32).collect(),
            vec![],
        );
        for &row in fold {
            store.read_rows(&[row], 0..row_length, &identity, &mut vector)?;
            sum_outside_fold
                .iter_mut()
                .zip(&vector)
                .for_each(|(sum, value)| *sum -= value);
            monitor.check_cancelled()?;
        }
        let mut entries = vec![];
        for &row in fold
            .iter()
            .filter(|&&row| row < query_count && fold.len() < row_count)
        {
            store.read_rows(&[row], 0..row_length, &identity, &mut vector)?;
            for (block, range) in block_ranges.iter().enumerate() {
                let product = compute_row_products(
                    &[&vector[range.clone()]],
                    &sum_outside_fold[range.clone()],
                )[0];
                entries.push((
                    row * block_ranges.len() + block,
                    product / (row_count - fold.len()) as f32,
                ));
            }
        }
        Ok(entries)
    };
    let entries: Result<Vec<_>> = rows
        .par_chunk_by(|&left, &right| folds[left] == folds[right])
        .map(score_fold)
        .collect();
    let mut similarities = vec![f32::NAN; query_count * block_ranges.len()];
    for (index, similarity) in entries?.concat() {
        similarities[index] = similarity;
    }
    Ok(similarities)
}
