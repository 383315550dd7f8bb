"""Images and videos outside a dataset: reading, drawing, enhancing and predicted boxes."""
