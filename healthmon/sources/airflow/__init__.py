"""The source for Apache Airflow 2.6 to 3.4."""
