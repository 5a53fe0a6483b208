"""The paper's Tables 1-8 and Figure 3, on user-supplied datasets and models."""
